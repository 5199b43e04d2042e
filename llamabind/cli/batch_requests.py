"""What a line of `llamabind batch` asks for."""

import contextlib
import difflib
import json
import re
from typing import Any, NamedTuple

from llamabind.cli.batch_input import Line
from llamabind.engine.request.options import SAMPLING, ChatOptions
from llamabind.errors import InvalidInputError

Json = dict[str, Any]
_PROMPTS = ("messages", "prompt", "text")
_OPTIONS = (*ChatOptions.__annotations__, "parse_special")
_INTEGERS = ("max_tokens", "top_k", "seed", "logprobs", "thinking")
_TEXTS = ("prompt", "text", "regex", "grammar", "id")  # cells that are never JSON
_PLACE = re.compile(r"\{\{|\}\}|\{(\w[\w -]*)\}")
# Of OpenAI's body: what changes no answer here.
_BOOKKEEPING = ("model", "stream", "user", "metadata", "store", "service_tier", "prompt_cache_key")


class Asked(NamedTuple):
    """A call of `chat`, or with `continues` of `generate`."""

    prompt: Any
    continues: bool
    options: Json


def columns_of(template: str) -> list[str]:
    return [found[1] for found in _PLACE.finditer(template) if found[1]]


def read(line: Line, template: str | None, system: str | None, carried: Json) -> Asked:
    """The id and the columns that are no options go into `carried`, even if it then raises."""
    fields = line.parse()
    if "custom_id" in fields and "body" in fields:
        carried["id"] = carried["custom_id"] = fields["custom_id"]
        request = _from_openai(fields)
    elif template is not None:  # every column is data, even one named "temperature"
        carried |= {"id" if name.lower() == "id" else name: v for name, v in fields.items()}
        request = {"prompt": _filled(template, fields)}
    else:
        request = _sorted_out(fields, line.is_row, carried)
    keys = [key for key in _PROMPTS if key in request]
    if len(keys) != 1:
        raise InvalidInputError("A line needs one of 'messages', 'prompt' and 'text'.")
    prompt, continues = request.pop(keys[0]), keys == ["text"]
    for name in _INTEGERS:  # pandas writes a column with gaps as floats
        if isinstance(request.get(name), float) and request[name].is_integer():
            request[name] = int(request[name])
    if isinstance(biases := request.get("logit_bias"), dict):  # JSON keys are strings
        request["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    if (system := request.pop("system", system)) is not None:
        if continues:
            raise InvalidInputError("A system message needs 'prompt' or 'messages', not 'text'.")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = [{"role": "system", "content": system}, *turns]
    return Asked(prompt, continues, request)


def _filled(template: str, fields: Json) -> str:
    """In one pass, so that braces in a cell stay text."""
    by_name = {name.lower(): value for name, value in fields.items()}

    def value_for(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0]
        if found[1].lower() not in by_name:
            raise InvalidInputError(
                f"The template names {found[0]}, and the line has no such column."
            )
        value = by_name[found[1].lower()]
        return (
            value
            if isinstance(value, str)
            else ""
            if value is None
            else json.dumps(value, ensure_ascii=False)
        )

    return _PLACE.sub(value_for, template)


def _sorted_out(fields: Json, is_row: bool, carried: Json) -> Json:
    request, typos = {}, []
    has_prompt = any(name.lower() == "prompt" and value for name, value in fields.items())
    for name, value in fields.items():
        key = name.lower().replace(" ", "_")
        if key == "id":
            carried["id"] = value
        elif key not in (*_PROMPTS, *_OPTIONS, "system") or (
            is_row and has_prompt and key == "text"
        ):
            carried[name] = value
            typos += (
                [name] if difflib.get_close_matches(key, [*SAMPLING, "max_tokens"], 1, 0.9) else []
            )
        elif value is not None and not (is_row and value == ""):
            request[key] = _from_cell(key, value) if is_row else value
    if typos:  # carrying it through would silently drop what was to shape the answer
        raise InvalidInputError(f"{typos[0]!r} looks like a misspelt option. Correct or rename it.")
    return request


def _from_cell(key: str, text: str) -> Any:
    if key in (*_TEXTS, "system"):
        return text
    is_simple = re.fullmatch(r"-?\d+,\d+|true|false", text.strip(), re.I)
    with contextlib.suppress(ValueError):
        return json.loads(text.replace(",", ".").lower() if is_simple else text)
    return text


def _from_openai(fields: Json) -> Json:
    url, body = fields.get("url") or "/v1/chat/completions", fields["body"]
    if url not in ("/v1/chat/completions", "/v1/completions") or not isinstance(body, dict):
        raise InvalidInputError(
            "A line of OpenAI's needs a body for /v1/chat/completions or /v1/completions."
        )
    request = {k: v for k, v in body.items() if v is not None and k not in _BOOKKEEPING}
    if request.pop("n", 1) != 1:
        raise InvalidInputError("A line gets one answer. Repeat it, in place of n.")
    for theirs, ours in (("max_completion_tokens", "max_tokens"), ("prompt", "text")):
        if theirs in request:
            request[ours] = request.pop(theirs)
    if isinstance(request.get("logprobs", False), bool):
        wanted, n_top = request.pop("logprobs", False), request.pop("top_logprobs", 0)
        request |= {"logprobs": n_top} if wanted else {}
    form = request.pop("response_format", {"type": "text"})
    try:
        if form["type"] != "text":
            is_free = form["type"] == "json_object"
            request["schema"] = {"type": "object"} if is_free else form["json_schema"]["schema"]
    except (KeyError, TypeError):
        raise InvalidInputError(
            "response_format must be text, json_object or json_schema."
        ) from None
    return request
