"""The list of choices that /v1/chat/completions and /v1/completions both answer with."""

import functools
from collections.abc import AsyncIterator
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.engine.requests.request import Request
from llamabind.protocols.answers import timings
from llamabind.protocols.openai.choices_output import Render, usage
from llamabind.protocols.requests import MAX_GENERATIONS
from llamabind.server.routes.bodies import event
from llamabind.server.routes.call import Answer, Call
from llamabind.server.routes.streams import merged


def count(call: Call) -> int:
    """The answers that are wanted for each prompt."""
    return checks.integer("n", call.fields.take("n", int, 1), 1, MAX_GENERATIONS)


async def answer(
    call: Call, requests: list[Request], n: int, render: Render, extra_size: int = 0
) -> Answer:
    fields, method = call.fields, requests[0].kind
    stream = fields.take("stream", bool)
    with_usage = fields.inner("stream_options").take("include_usage", bool)
    generations = await call.start(requests)

    kind = "text_completion"
    if method == "chat":
        kind = "chat.completion.chunk" if stream else "chat.completion"
    prefix = "chatcmpl" if method == "chat" else "cmpl"
    head = {
        "id": f"{prefix}-{call.id}",
        "object": kind,
        "created": call.created,
        "model": call.name,
    }

    def choice(index: int, item: lb.Chunk | lb.Result) -> dict[str, Any]:
        reason = item.finish_reason if isinstance(item, lb.Result) else None
        return {"index": index, "finish_reason": reason, **render(index, item, bool(stream))}

    async def events() -> AsyncIterator[str]:
        unnamed = list(range(len(generations))) if method == "chat" else []
        async for index, item in merged(generations):
            # The roles go first and in order, since OpenAI's SDK expects choice 0 to open the
            # stream. They go alone, since clients count a first chunk's logprobs twice.
            while unnamed:
                first = {
                    "index": unnamed.pop(0),
                    "delta": {"role": "assistant", "content": ""},
                    "finish_reason": None,
                }
                yield event(head | {"choices": [first]})
            extra = timings(item) if isinstance(item, lb.Result) else {}
            yield event(head | {"choices": [choice(index, item)]} | extra)
        if with_usage:
            yield event(head | {"choices": [], "usage": usage([await g for g in generations], n)})
        yield "data: [DONE]\n\n"

    if stream:
        return events()
    results = [await generation for generation in generations]
    choices = [functools.partial(choice, *pair) for pair in enumerate(results)]
    whole = head | {"choices": choices, "usage": usage(results, n)}
    whole |= timings(max(results, key=lambda result: result.timings.total))
    return await call.encode(extra_size + sum(map(_size, results)), whole)


def _size(result: lb.Result) -> int:
    """Roughly how many bytes of JSON it makes."""
    logprobs = len(result.logprobs) * (1 + len(result.logprobs[0].top)) if result.logprobs else 0
    return 4 * len(result.tokens) + 64 * logprobs
