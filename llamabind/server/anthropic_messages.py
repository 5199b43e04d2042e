"""/v1/messages and its token count."""

from collections.abc import AsyncIterator
from typing import Any

import llamabind as lb
from llamabind.server import openai_options
from llamabind.server.bodies import event
from llamabind.server.call import GENERATORS, Answer, Call
from llamabind.server.fields import REQUIRED, Fields
from llamabind.server.streams import additions, timings

Json = dict[str, Any]
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def count_tokens(call: Call) -> Answer:
    conversation, options = await call.convert(lambda: _request(call.fields))
    engine = await call.model(*GENERATORS)
    tokens = await call.compute(lambda: engine.chat_tokens(conversation, **options))
    return {"input_tokens": len(tokens)}


async def messages(call: Call) -> Answer:
    stream, limit = call.fields.take("stream", bool), call.fields.take("max_tokens", int, REQUIRED)
    conversation, options = await call.convert(lambda: _request(call.fields))
    generation = await call.chat(conversation, options | {"max_tokens": limit})
    head = {"id": f"msg_{call.id}", "type": "message", "role": "assistant", "model": call.name}
    if stream:
        return _events(call, head, generation)
    result = await generation
    texts = {"reasoning": result.reasoning, "text": result.text}
    blocks = [_block((kind,), text) for kind, text in texts.items() if text]
    blocks += [_block(("call", c.id, c.name), c.arguments) for c in result.tool_calls]
    return head | {
        "content": blocks,
        **_ending(result),
        "usage": _usage(result.usage),
        **timings(result),
    }


async def _events(call: Call, head: Json, generation: lb.Generation) -> AsyncIterator[str]:
    def named(kind: str, **body: Any) -> str:
        return event({"type": kind, **body}, kind)

    chunk = await anext(generation, None)
    empty: Json = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(call.usage_so_far()),
    }
    yield named("message_start", message=head | empty)
    index, block = -1, tuple[str, ...]()
    while chunk:
        for addition in additions(chunk):
            if addition.block != block:
                if block:
                    yield named("content_block_stop", index=index)
                index, block = index + 1, addition.block
                yield named("content_block_start", index=index, content_block=_block(block, None))
            kind, key = _DELTAS[block[0]]
            yield named(
                "content_block_delta", index=index, delta={"type": kind, key: addition.text}
            )
        chunk = await anext(generation, None)
    result = await generation
    if block:
        yield named("content_block_stop", index=index)
    yield named(
        "message_delta", delta=_ending(result), usage=_usage(result.usage), **timings(result)
    ) + named("message_stop")


def _block(block: tuple[str, ...], content: Any) -> Json:
    if block[0] == "call":
        return {"type": "tool_use", "id": block[1], "name": block[2], "input": content or {}}
    if block[0] == "text":
        return {"type": "text", "text": content or ""}
    return {"type": "thinking", "thinking": content or "", "signature": ""}


def _ending(result: lb.Result) -> Json:
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(
        str(result.finish_reason), "end_turn"
    )
    return {"stop_reason": "stop_sequence" if result.stop else reason, "stop_sequence": result.stop}


def _usage(usage: lb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }


def _request(fields: Fields) -> tuple[list[Json], Json]:
    options = fields.same("temperature", "top_p", "top_k") | {
        "stop": fields.take("stop_sequences", list)
    }
    tools = fields.each("tools", fields.take("tools", list, []))
    options["tools"] = [
        tool.one_of("type", "custom") and openai_options.tool(tool, "input_schema")
        for tool in tools
    ]
    choice, thinking, output = map(fields.inner, ("tool_choice", "thinking", "output_config"))
    kind = choice.one_of("type", "auto", "any", "tool", "none")
    options["tool_choice"] = (
        {"function": choice.same("name")} if kind == "tool" else kind.replace("any", "required")
    )
    options["parallel_tool_calls"] = not choice.take("disable_parallel_tool_use", bool)
    mode = thinking.one_of("type", "disabled", "enabled", "adaptive")
    options["thinking"] = (
        thinking.take("budget_tokens", int, REQUIRED)
        if mode == "enabled"
        else None
        if mode == "adaptive"
        else False
    )
    options["schema"] = openai_options.schema(output.inner("format"), nested=False)
    for part in (choice, thinking, output):
        part.done()

    conversation = _turn(fields, "system", "system")
    for message in fields.each("messages", fields.take("messages", list, REQUIRED)):
        conversation += _turn(message, "content", message.one_of("role", "user", "assistant")) or [
            {}
        ]
        message.done()
    fields.done("metadata", "service_tier", "cache_control")
    return conversation, options


def _turn(holder: Fields, key: str, role: str) -> list[Json]:
    """A turn's blocks as messages: its tool results, and then the rest."""
    content = holder.take(key, str | list, [])
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results: list[Json] = []
    message: Json = {}
    for block in holder.each(key, content):
        own = {"user": ["tool_result"], "assistant": ["tool_use", "thinking"]}.get(role, [])
        kind = block.one_of("type", "text", "image", *own)
        if kind == "text":
            message.setdefault("content", []).append(
                {"type": "text", "text": block.take("text", str, REQUIRED)}
            )
        elif kind == "image":
            source = block.inner("source")
            source.one_of("type", "base64")
            url = f"data:;base64,{source.take('data', str, REQUIRED)}"
            message.setdefault("content", []).append({"type": "image_url", "image_url": url})
        elif kind == "thinking":
            message["reasoning_content"] = block.take("thinking", str, REQUIRED)
        elif kind == "tool_use":
            function = {"name": block.take("name"), "arguments": block.take("input", dict)}
            message.setdefault("tool_calls", []).append(
                {"id": block.take("id"), "function": function}
            )
        else:
            [result] = _turn(block, "content", "tool") or [{"role": "tool", "content": ""}]
            if block.take("is_error", bool):
                parts = result["content"]
                result["content"] = (
                    f"Error: {parts}"
                    if isinstance(parts, str)
                    else [{"type": "text", "text": "Error:"}, *parts]
                )
            results.append(result | {"tool_call_id": block.take("tool_use_id", str, REQUIRED)})
        block.done("cache_control", "signature", "citations", "caller", "parsed_output")
    if message:
        results.append({"role": role, "content": "", **message})
    return results
