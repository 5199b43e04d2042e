"""A request to /v1/messages, as messages and the engine's options."""

import re
from typing import Any

from llamabind.chat.prompt.provider_formats import as_text
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options

Json = dict[str, Any]
# Claude Code's note to Anthropic. It changes with each request, so nothing behind it would be cached.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)+\s*")


def read(fields: Fields) -> tuple[list[Json], Json]:
    options = fields.same("temperature", "top_p", "top_k", "cache_salt")
    options["stop"] = fields.take("stop_sequences", list)
    listed = fields.each("tools", fields.take("tools", list, []))
    tools = [openai_options.tool(tool, "input_schema") for tool in listed]
    choice, thinking, output = map(fields.inner, ("tool_choice", "thinking", "output_config"))
    kind = choice.take("type", str)
    wanted = {"any": "required", "tool": {"function": choice.same("name")}}.get(kind, kind)
    options |= openai_options.offering(tools, wanted)
    if (only_one := choice.take("disable_parallel_tool_use", bool)) is not None:
        options["parallel_tool_calls"] = not only_one
    mode = thinking.take("type", str)
    if mode == "enabled":
        options["thinking"] = thinking.take("budget_tokens", int, REQUIRED)
    elif mode:
        options["thinking"] = None if mode == "adaptive" else False
    options |= openai_options.effort(output, "effort")
    options |= openai_options.schema(fields.inner("output_format"))
    options |= openai_options.schema(output.inner("format"))

    system = _turn(fields, "system", "system")
    system[0]["content"] = _without_billing(system[0]["content"])
    conversation = system if system[0]["content"] else []
    for message in fields.each("messages", fields.take("messages", list, REQUIRED)):
        role = message.one_of("role", "user", "assistant", "system")
        conversation += _turn(message, "content", role)
    return conversation, options


def _without_billing(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return _BILLING.sub("", content)
    return [_text(text) for part in content if (text := _BILLING.sub("", part["text"]))]


def _turn(holder: Fields, key: str, role: str) -> list[Json]:
    """A turn's blocks as messages: its tool results, and then the rest."""
    content = holder.take(key, str | list, [])
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results: list[Json] = []
    message: Json = {"role": role, "content": []}
    for raw, block in zip(content, holder.each(key, content), strict=True):
        kind = raw.get("type")
        if kind == "thinking":
            thought = block.take("thinking", str, REQUIRED)
            message.setdefault("reasoning_details", []).append(thought)
        elif kind == "tool_use":
            function = {"name": block.take("name"), "arguments": block.take("input")}
            call = {"id": block.take("id"), "function": function}
            message.setdefault("tool_calls", []).append(call)
        elif kind == "tool_result":
            parts = _content(block, "content")
            if block.take("is_error", bool):
                parts.insert(0, _text("Error:"))
            call_id = block.take("tool_use_id", str, REQUIRED)
            results.append({"role": "tool", "tool_call_id": call_id, "content": parts})
        else:
            message["content"] += _parts(raw, block)
    return results if results and not message["content"] else [*results, message]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _content(holder: Fields, key: str) -> list[Json]:
    content = holder.take(key, str | list, [])
    if isinstance(content, str):
        return [_text(content)]
    pairs = zip(content, holder.each(key, content), strict=True)
    return [part for raw, block in pairs for part in _parts(raw, block)]


def _parts(raw: Json, block: Fields) -> list[Json]:
    kind = raw.get("type")
    if kind == "text":
        return [_text(block.take("text", str, REQUIRED))]
    if kind == "image":
        data = block.inner("source").take("data", str, REQUIRED)
        return [{"type": "image_url", "image_url": f"data:;base64,{data}"}]
    if kind == "search_result":
        heading = [_text(text) for key in ("title", "source") if (text := block.take(key, str))]
        return heading + _content(block, "content")
    if kind == "document":
        heading = [_text(text) for key in ("title", "context") if (text := block.take(key, str))]
        source = block.inner("source")
        return heading + _content(source, "data" if source.take("type") == "text" else "content")
    return [_text(as_text(raw))]  # what a hosted tool did
