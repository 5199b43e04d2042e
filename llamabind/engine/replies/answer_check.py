"""The last check of a finished answer, in its caller's thread.

No grammar enforces every JSON Schema keyword, and some silently allow a wrong value. So every
answer and tool call is validated, and one that breaks its schema is an error, not a result.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from llamabind.engine.replies.results import Result, UnparsedResult
from llamabind.engine.requests.options import Options
from llamabind.errors import InvalidAnswerError, MalformedAnswerError
from llamabind.schema.python_types import loads


def checked_result(options: Options, parse: Callable[[str], Any] | None, result: Result) -> Result:
    functions = {tool["function"]["name"]: tool["function"] for tool in options.tools}
    for call in result.tool_calls if result.finish_reason else ():
        if call.name not in (options.forced_tools or functions):
            raise MalformedAnswerError(
                f"The model called {call.name!r}, which it was not offered. Try again."
            )
        function = functions[call.name]
        if function.get("strict", True):
            advice = "Try again, or add 'strict': False to the function and check the arguments yourself."
            _validate(call.arguments, function["parameters"], f"The call to {call.name}", advice)
    if result.stop is not None:
        _check_cut(options, result)
    if parse and result.finish_reason in ("length", None) and _allows_null(options.schema or {}):
        return UnparsedResult.of(result)
    if not (parse and result.finish_reason == "stop"):
        return result
    try:
        advice = (
            "Try again, or remove that keyword."
            if result.stop is None
            else "Leave out the stop string."
        )
        _validate(loads(result.text), options.schema or {}, "The answer", advice)
        return dataclasses.replace(result, parsed=parse(result.text))
    except InvalidAnswerError:
        raise
    except Exception as error:  # a validator may raise anything
        fix = "Put the rule in the schema" if result.stop is None else "Leave out the stop string"
        raise InvalidAnswerError(
            f"The answer {result.text[:200]!r} was refused: {error}. {fix}, or try again."
        ) from error


def _allows_null(schema: dict[str, Any]) -> bool:
    try:
        _validate(None, schema, "null", "")
    except InvalidAnswerError:
        return False
    return True


def _check_cut(options: Options, result: Result) -> None:
    """A stop string has ended the answer, perhaps before its constraint was met."""
    if options.regex:
        whole = {"pattern": rf"\A(?:{options.regex})\Z"}
        _validate(result.text, whole, "The answer", "Leave out the stop string.")
    elif options.choices and result.text not in options.choices:
        raise InvalidAnswerError("A stop string cut the label short. Leave out the stop string.")


def _validate(value: Any, schema: dict[str, Any], what: str, advice: str) -> None:
    from llamabind.schema import validation  # slow to import

    try:
        found = validation.first_error(value, schema)
    except Exception as problem:
        keyword = (
            "its keyword 'pattern'"
            if isinstance(problem, validation.PatternError)
            else "its schema"
        )
        raise InvalidAnswerError(
            f"{what} could not be checked against {keyword}: {problem}. {advice}"
        ) from None
    if found:
        error, steps = found
        path = "".join(f"/{step}" for step in steps[:-1])
        raise InvalidAnswerError(
            f"{what} breaks the keyword {error.validator!r} at #{path}, which its grammar "
            f"cannot enforce: {error.message[:200]}. {advice}"
        )
