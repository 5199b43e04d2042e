"""Turning a line of `llamabind batch` into a call to the engine."""

import ast
import contextlib
import difflib
import json
import re
from typing import Any, NamedTuple

import llamabind as lb
from llamabind import protocols
from llamabind.checks import show, whole
from llamabind.cli.batch.reader import PROMPTS, Line
from llamabind.cli.batch.template import filled
from llamabind.engine.requests.keywords import SAMPLING, ChatOptions
from llamabind.errors import InvalidInputError
from llamabind.text import without_lone_surrogates

Json = dict[str, Any]
# A column named "priority" or "caller" is data: a batch has its engine to itself, and keeps its order.
_OPTIONS = {*ChatOptions.__annotations__, "parse_special"} - {"priority", "caller"}
_INTEGERS = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "thinking")
_TEXTS = ("prompt", "text", "system", "regex", "grammar", "reasoning_effort", "overflow")
_TEXTS_OR_JSON = ("stop", "cache", "cache_salt", "adapter", "tool_choice")  # a number here is text
# Other programs' names for our options.
_FOREIGN = {
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("response_format", "json_schema"), "schema"),
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "stop_sequences": "stop",
    "system_prompt": "system",
    "chat_template_kwargs": "template_args",
}
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\1\d{3})*")


class LineRequest(NamedTuple):
    """A call of `chat` or `generate`."""

    method: str
    prompt: Any
    options: Json


def start(
    llm: lb.Engine, line: Line, template: str | None, system: str | None, carried: Json
) -> tuple[lb.Generation, list[str]]:
    """Start a line's generation. Return it with the names of the fields that were not applied.

    The id and the columns that are not options go into `carried`, even if this raises an error.
    """
    fields = line.parse()
    if "custom_id" not in fields or "body" not in fields:
        method, prompt, options = read(fields, line.is_row, template, system, carried)
        return getattr(llm, method)(prompt, **options), []
    carried["id"] = carried["custom_id"] = fields["custom_id"]
    url, body = fields.get("url") or _ROUTES[0], fields["body"]
    if url not in _ROUTES or not isinstance(body, dict):
        raise InvalidInputError(
            f"An OpenAI batch line needs a body, and one of these URLs: {' or '.join(_ROUTES)}."
        )
    call = protocols.read(url, body)
    for name, is_set in {
        "n": call.n > 1,
        "echo": call.echo,
        "A list of prompts": call.prompts[1:],
    }.items():
        if is_set:
            raise InvalidInputError(f"{name} works only in `llamabind serve`.")
    call.prompts = [_with_system(system, call.method, call.prompts[0])]
    call.fit(llm)
    return next(call.start(llm)), call.not_applied


def read(
    fields: Json, is_row: bool, template: str | None, system: str | None, carried: Json
) -> LineRequest:
    """Read a line in llamabind's own format."""
    if template is not None:  # every column is data, even one named "temperature"
        carried |= {_carried_as(name, fields): value for name, value in fields.items()}
        request = {"prompt": filled(template, fields)}
    else:
        request = _split_columns(fields, is_row, carried)
    keys = [key for key in PROMPTS if key in request]
    if len(keys) != 1:
        raise InvalidInputError("A line needs one of 'messages', 'prompt' and 'text'.")
    prompt, method = request.pop(keys[0]), "generate" if keys == ["text"] else "chat"
    # pandas may write counts as floats.
    request = {name: whole(value) for name, value in request.items()}
    if isinstance(biases := request.get("logit_bias"), dict):  # JSON keys are strings
        request["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    return LineRequest(method, _with_system(request.pop("system", system), method, prompt), request)


def _with_system(system: str | None, method: str, prompt: Any) -> Any:
    if system is None:
        return prompt
    if method == "generate":
        raise InvalidInputError("A system message needs 'prompt' or 'messages', not 'text'.")
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system}, *turns]


def _carried_as(name: str, fields: Json) -> str:
    return "id" if name.lower() == "id" and "id" not in fields else name


def _split_columns(fields: Json, is_row: bool, carried: Json) -> Json:
    settings: Json = {}
    problems = []  # a misspelt option must fail, or it would be copied to the output and ignored
    has_prompt = any(name.lower() == "prompt" and value for name, value in fields.items())
    for name, value in fields.items():
        key = name.lower().replace(" ", "_").replace("-", "_")
        if key not in (*PROMPTS, *_OPTIONS, "system") or (is_row and has_prompt and key == "text"):
            carried[_carried_as(name, fields)] = value
            close = difflib.get_close_matches(key, [*SAMPLING, "max_tokens"], 1, 0.9)
            if value not in (None, "") and (meant := _FOREIGN.get(key, "".join(close))):
                problems.append(f"{name!r} is not an option. Did you mean {meant!r}? Rename it.")
        elif value is not None and not (is_row and value == ""):
            if key in settings:
                problems.append(f"The line gives {key!r} twice. Remove one.")
            settings[key] = value
    if problems:
        raise InvalidInputError(problems[0])
    for key, value in settings.items():
        if isinstance(value, str) and key not in _TEXTS and (is_row or key not in _TEXTS_OR_JSON):
            settings[key] = _from_cell(key, value)
    return {key: value for key, value in settings.items() if value is not None}


def _from_cell(key: str, cell: str) -> Any:
    """The value of an option that is written as text."""
    text = cell.strip()
    is_nested = re.match(r"\[\s*[{\]]" if key == "messages" else r"[\[{]", text)
    if is_nested:
        with contextlib.suppress(ValueError):
            return json.loads(without_lone_surrogates(text))
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return ast.literal_eval(text)  # as pandas writes a list into a cell
        if key != "stop" or re.match(r"\[\s*[\"']", text):
            raise InvalidInputError(f"{key} is not valid JSON: {show(cell)}.")
    if text.lower() in ("true", "false") and key not in ("messages", "stop"):
        return text.lower() == "true"
    if key == "messages":
        return cell
    if key in _TEXTS_OR_JSON:
        with contextlib.suppress(ValueError):
            return json.loads(text) if text.startswith('"') or text == "null" else cell
        return cell
    if key in _INTEGERS and (grouped := _THOUSANDS.fullmatch(text)):
        return int(text.replace(grouped[1], ""))
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text.replace(",", "."))
    return None if text in ("", "null") else cell
