"""/v1/messages and its token count."""

from collections.abc import AsyncIterator
from typing import Any

import llamabind as lb
from llamabind.protocols.anthropic import messages_input
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import openai_options
from llamabind.server.bodies import event
from llamabind.server.call import GENERATORS, Answer, Call
from llamabind.server.streams import additions, timings

Json = dict[str, Any]
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def _request(call: Call) -> tuple[list[Json], Json]:
    conversation, options = await call.convert(lambda: messages_input.read(call.fields))
    wishes = ["thinking"] if options.get("thinking", False) is not False else []
    if openai_options.asks_for_effort(options):
        wishes.append("output_config.effort")
    await call.note_reasoning(*wishes)
    if "thinking" not in options:  # in this protocol it is off unless asked for
        options["thinking"] = await call.unless_default("thinking", False)
    return conversation, options


async def count_tokens(call: Call) -> Answer:
    conversation, options = await _request(call)
    engine = await call.model(*GENERATORS)
    tokens = await call.compute(lambda: engine.chat_tokens(conversation, **options))
    return {"input_tokens": len(tokens)}


async def messages(call: Call) -> Answer:
    stream, limit = call.fields.take("stream", bool), call.fields.take("max_tokens", int, REQUIRED)
    conversation, options = await _request(call)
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
