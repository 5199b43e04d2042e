"""What a line of `llamabind batch` asks for."""

import ast
import contextlib
import difflib
import json
import re
from typing import Any, NamedTuple

from llamabind.checks import show, whole
from llamabind.cli.batch.reader import PROMPTS, Line
from llamabind.cli.batch.template import filled
from llamabind.engine import frontend
from llamabind.engine.engine import Engine
from llamabind.engine.replies.generation import Generation
from llamabind.engine.requests.keywords import SAMPLING, ChatOptions
from llamabind.errors import InvalidInputError
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options, openai_tables, responses_input
from llamabind.protocols.problems import Problem
from llamabind.protocols.requests import Method, requests_for
from llamabind.protocols.rules import sift
from llamabind.text import without_lone_surrogates

Json = dict[str, Any]
_OPTIONS = (*ChatOptions.__annotations__, "parse_special")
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


def read(line: Line, template: str | None, system: str | None, carried: Json) -> Asked:
    """The id and the columns that are no options go into `carried`, even if it then raises."""
    fields, not_applied = line.parse(), list[str]()
    is_openai = "custom_id" in fields and "body" in fields
    if is_openai:
        carried["id"] = carried["custom_id"] = fields["custom_id"]
        request, not_applied = _from_openai(fields)
    elif template is not None:  # every column is data, even one named "temperature"
        carried |= {_carried_as(name, fields): value for name, value in fields.items()}
        request = {"prompt": filled(template, fields)}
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


def _carried_as(name: str, fields: Json) -> str:
    return "id" if name.lower() == "id" and "id" not in fields else name


def _sorted_out(fields: Json, is_row: bool, carried: Json) -> Json:
    settings: Json = {}
    problems = []  # carrying such a column through would drop what was to shape the answer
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
