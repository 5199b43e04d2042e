"""Translates requests to /api/chat and /api/generate into engine calls."""

import functools
import json
import struct
from contextlib import suppress
from typing import Any

from llamabind.checks import INT32_MAX
from llamabind.protocols.engine_call import EngineCall, Json
from llamabind.protocols.fields import Fields
from llamabind.protocols.ollama.ollama_output import CONTEXT_VERSION, LineWriter
from llamabind.protocols.openai import openai_options

_FIELD_NAMES = {"thinking": "think", "reasoning_effort": "think"}


def only_loads(body: Json) -> bool:
    return not any(map(body.get, ("messages", "prompt", "suffix", "images")))


def chat(fields: Fields) -> EngineCall:
    messages = fields.take("messages", list, [])
    messages = [*map(_message, messages, fields.each("messages", messages))]
    listed = fields.each("tools", fields.take("tools", list, []))
    tools = [_tool(each.inner("function")) for each in listed]
    options = _options(fields) | _chat_options(fields) | {"tools": tools or None}
    writer = functools.partial(LineWriter, True, None)
    return EngineCall("chat", [messages], options, writer, field_names=_FIELD_NAMES)


def generate(fields: Fields) -> EngineCall:
    options, prompt = _options(fields), fields.take("prompt", str, "")
    raw, suffix = fields.take("raw", bool, False), fields.take("suffix", str)
    if raw or suffix:
        for key in ("system", "images", "context", "think", "truncate"):
            if fields.has(key):
                raise fields.refuse(
                    key, "needs the chat template, which is not used with raw or suffix"
                )
        # A raw prompt is a rendered template, so parse its control tokens. Code to infill stays text.
        options |= {"suffix": suffix or None, "parse_special": raw}
        return EngineCall("generate", [prompt], options, functools.partial(LineWriter, False, None))
    messages = _history(fields)
    if system := fields.take("system", str):  # it replaces the system message of an earlier turn
        turns = [message for message in messages if message["role"] != "system"]
        messages = [{"role": "system", "content": system}, *turns]
    messages.append(_message({"role": "user", "content": prompt}, fields))
    options |= _chat_options(fields)
    writer = functools.partial(LineWriter, False, messages)
    return EngineCall("chat", [messages], options, writer, field_names=_FIELD_NAMES)


def _tool(function: Fields) -> Json:
    """Ollama's Python client writes a union of types as one string, in an order that varies between runs."""
    tool = openai_options.tool(function)
    properties = (tool["function"]["parameters"] or {}).get("properties")
    for each in properties.values() if isinstance(properties, dict) else ():
        if isinstance(each, dict) and isinstance(kind := each.get("type"), str) and ", " in kind:
            each["type"] = sorted(kind.split(", "))
    return tool


def _message(given: Json, fields: Fields) -> Json:
    """Move a message's images into its content. Ollama's Python client omits an empty content."""
    content = "" if given.get("content") is None else given["content"]
    if images := fields.take("images", list):
        texts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        content = [*({"type": "image", "data": data} for data in images), *texts]
    return given | {"content": content, "images": None}


def _history(fields: Fields) -> list[Json]:
    """Decode the messages in a `context` that `LineWriter` wrote."""
    if not (context := fields.take("context", list)):
        return []
    with suppress(struct.error, ValueError):
        text = struct.pack(f"<{len(context) - 1}i", *context[1:]).decode()
        pairs = [line.split(' "', 1) for line in text.split("\n")]
        if context[0] == CONTEXT_VERSION:
            return [{"role": role, "content": json.loads(f'"{rest}')} for role, rest in pairs]
    raise fields.refuse(
        "context", "is from another server, or from a turn with an image. Use /api/chat instead"
    )


def _options(fields: Fields) -> Json:
    inner, wanted = fields.inner("options"), fields.take("format", str | dict, "")
    options = openai_options.sampling(inner) | fields.pass_through("priority", "cache_salt")
    if (limit := inner.take("num_predict", int, inner.take("max_tokens", int))) is not None:
        options["max_tokens"] = limit if limit > 0 else INT32_MAX  # to Ollama, 0 is no limit too
    if wanted not in ("", "json") and isinstance(wanted, str):
        raise fields.refuse("format", 'must be "json" or a JSON Schema')
    schema: Any = {"type": "object"} if wanted == "json" else None if wanted == "" else wanted
    n_top = fields.take("top_logprobs", int, 0)
    logprobs = n_top if fields.take("logprobs", bool) or n_top else None
    return openai_options.with_schema(options, schema) | {"logprobs": logprobs}


def _chat_options(fields: Fields) -> Json:
    think = fields.take("think", bool | str)
    overflow = {True: "drop_oldest", False: "error"}.get(fields.take("truncate", bool))
    return {
        "reasoning_effort" if isinstance(think, str) else "thinking": think,
        "overflow": overflow,
    }
