"""The last check of a finished answer, in its caller's thread.

Upstream's grammars leave keywords out without a word, and which ones depends on the model's format.
So what they produced is validated, and an answer that breaks its schema is an error, not a result.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from llamabind.engine.request.options import Options
from llamabind.engine.results import Result
from llamabind.errors import InvalidInputError, NativeError


def conclude(
    options: Options, parse: Callable[[str], Any] | None, result: Result, needs_validation: bool
) -> Result:
    """`needs_validation` says that upstream's grammar wrote the text."""
    functions = {tool["function"]["name"]: tool["function"] for tool in options.tools}
    for call in result.tool_calls if result.finish_reason else ():
        if call.name not in (options.forced_tools or functions):
            raise NativeError(
                f"The model called {call.name!r}, which it was not offered. Try again."
            )
        function = functions[call.name]
        if function.get("strict", True):
            advice = "Try again, or add 'strict': False to the function and check the arguments yourself."
            _validate(call.arguments, function["parameters"], f"The call to {call.name}", advice)
    if not parse or result.finish_reason != "stop":
        return result
    try:
        if needs_validation and options.schema:
            _validate(
                json.loads(result.text), options.schema, "The answer", "Try again, or remove it."
            )
        return dataclasses.replace(result, parsed=parse(result.text))
    except InvalidInputError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInputError(
            f"The answer {result.text[:200]!r} was refused: {error}. Put the rule in the schema, or try again."
        ) from error


def _validate(value: Any, schema: dict[str, Any], what: str, advice: str) -> None:
    from llamabind.engine.request import validation  # slow to import

    try:
        found = validation.first_error(value, schema)
    except Exception as problem:
        keyword = (
            "its keyword 'pattern'"
            if isinstance(problem, validation.PatternError)
            else "its schema"
        )
        raise InvalidInputError(
            f"{what} could not be checked against {keyword}: {problem}. {advice}"
        ) from None
    if found:
        error, steps = found
        path = "".join(f"/{step}" for step in steps[:-1])
        raise InvalidInputError(
            f"{what} breaks the keyword {error.validator!r} at #{path}, which this model's format "
            f"cannot enforce: {error.message[:200]}. {advice}"
        )
