"""What a line of `llamabind batch` asks for."""

import contextlib
import difflib
import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from llamabind.checks import whole
from llamabind.cli.batch.reader import PROMPTS, Line
from llamabind.engine import frontend
from llamabind.engine.engine import Engine
from llamabind.engine.generation import Generation
from llamabind.engine.keywords import SAMPLING, ChatOptions
from llamabind.errors import InvalidInputError
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options, openai_tables, responses_input
from llamabind.protocols.problems import Problem
from llamabind.protocols.requests import Method, requests_for
from llamabind.protocols.rules import sift

Json = dict[str, Any]
_OPTIONS = (*ChatOptions.__annotations__, "parse_special")
_INTEGERS = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "thinking")
_TEXTS = ("prompt", "text", "regex", "grammar", "id")  # cells that are never JSON
_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_PLAIN_NAME = re.compile(r"\w[\w -]*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(?:\1\d{3})*")
_ROUTES = {
    "/v1/chat/completions": openai_tables.CHAT,
    "/v1/completions": openai_tables.COMPLETIONS,
    "/v1/responses": openai_tables.RESPONSES,
}
_OF_THE_SERVER = {"n": 1, "echo": False, "suffix": ""}  # with the value that asks for nothing


class Asked(NamedTuple):
    """A call of `chat`, or with `continues` of `generate`."""

    prompt: Any
    continues: bool
    options: Json
    is_openai: bool  # whether the options are a protocol's, and not the method's keywords
    not_applied: list[str]


def columns_of(template: str) -> list[str]:
    return [found[1] for found in _PLACE.finditer(template) if found[1]]


def missing_columns(template: str, known: Collection[str]) -> list[str]:
    """Other braces are text, as in an example of JSON. `known` is in lower case."""
    unknown = [name for name in columns_of(template) if name.lower() not in known]
    return [
        name
        for name in unknown
        if _PLAIN_NAME.fullmatch(name)
        or ('"' not in name and difflib.get_close_matches(name.lower(), list(known), 1, 0.8))
    ]


def read(line: Line, template: str | None, system: str | None, carried: Json) -> Asked:
    """The id and the columns that are no options go into `carried`, even if it then raises."""
    fields, not_applied = line.parse(), list[str]()
    is_openai = "custom_id" in fields and "body" in fields
    if is_openai:
        carried["id"] = carried["custom_id"] = fields["custom_id"]
        request, not_applied = _from_openai(fields)
    elif template is not None:  # every column is data, even one named "temperature"
        carried |= {"id" if name.lower() == "id" else name: v for name, v in fields.items()}
        request = {"prompt": _filled(template, fields)}
    else:
        request = _sorted_out(fields, line.is_row, carried)
    keys = [key for key in PROMPTS if key in request]
    if len(keys) != 1:
        raise InvalidInputError("A line needs one of 'messages', 'prompt' and 'text'.")
    prompt, continues = request.pop(keys[0]), keys == ["text"]
    for name in _INTEGERS:  # pandas writes a column with gaps as floats
        if name in request:
            request[name] = whole(request[name])
    if isinstance(biases := request.get("logit_bias"), dict):  # JSON keys are strings
        request["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    if (system := request.pop("system", system)) is not None:
        if continues:
            raise InvalidInputError("A system message needs 'prompt' or 'messages', not 'text'.")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = [{"role": "system", "content": system}, *turns]
    return Asked(prompt, continues, request, is_openai, not_applied)


def start(llm: Engine, asked: Asked, defaults: Json) -> Generation:
    options = defaults | asked.options
    if not asked.is_openai:
        method: Any = llm.generate if asked.continues else llm.chat
        generation: Generation = method(asked.prompt, **options)
        return generation
    options = {name: value for name, value in options.items() if value is not None}
    kind: Method = "generate" if asked.continues else "chat"
    [request] = requests_for(frontend.dispatcher_of(llm), kind, [asked.prompt], options)
    return frontend.start(llm, request).generation


def _filled(template: str, fields: Json) -> str:
    """In one pass, so that braces in a cell stay text."""
    by_name = {name.lower(): value for name, value in fields.items()}
    if missing := missing_columns(template, by_name):
        raise InvalidInputError(
            f"The template names {{{missing[0]}}}, and the line has no such column."
        )

    def value_for(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0][0]
        value = by_name.get(found[1].lower(), found[0])
        if value is None:
            return ""
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return _PLACE.sub(value_for, template)


def _sorted_out(fields: Json, is_row: bool, carried: Json) -> Json:
    request, typos = {}, []
    has_prompt = any(name.lower() == "prompt" and value for name, value in fields.items())
    for name, value in fields.items():
        key = name.lower().replace(" ", "_")
        if key == "id":
            carried["id"] = value
        elif key not in (*PROMPTS, *_OPTIONS, "system") or (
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
    if key in _INTEGERS and (grouped := _THOUSANDS.fullmatch(text.strip())):
        return int(grouped[0].replace(grouped[1], ""))
    is_simple = re.fullmatch(r"-?\d+,\d+|true|false", text.strip(), re.I)
    with contextlib.suppress(ValueError):
        return json.loads(text.replace(",", ".").lower() if is_simple else text)
    return text


def _from_openai(line: Json) -> tuple[Json, list[str]]:
    """The request, as the server would read it, and the names of the fields that are not applied."""
    url, body = line.get("url") or "/v1/chat/completions", line["body"]
    if not isinstance(url, str) or url not in _ROUTES or not isinstance(body, dict):
        raise InvalidInputError(f"A line of OpenAI's needs a body for {' or '.join(_ROUTES)}.")
    try:
        body, not_applied = sift(body, _ROUTES[url])
        fields = Fields(body)
        for name, neutral in _OF_THE_SERVER.items():
            if body.get(name, neutral) != neutral:
                raise fields.refuse(name, "works only in `llamabind serve`")
        if url == "/v1/responses":
            messages, options, *_ = responses_input.read(fields)
            prompt = {"messages": messages}
        elif url == "/v1/completions":
            options = openai_options.of_completion(fields) | fields.same("parse_special")
            prompt = {"text": fields.take("prompt", default=REQUIRED)}
        else:
            options = openai_options.of_chat(fields)
            prompt = {"messages": fields.take("messages", default=REQUIRED)}
    except Problem as problem:
        raise InvalidInputError(str(problem)) from None
    # A limit of None is one that the line lifts.
    given = {k: v for k, v in options.items() if v is not None or k == "max_tokens"}
    return given | prompt, not_applied
