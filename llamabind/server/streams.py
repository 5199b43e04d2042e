"""Views of generations that several protocols stream."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from typing import NamedTuple

import llamabind as lb


async def merged(
    generations: list[lb.Generation],
) -> AsyncIterator[tuple[int, lb.Chunk | lb.Result]]:
    """Each generation's chunks and then its result, with its index, as they come."""
    if len(generations) == 1:
        async for chunk in generations[0]:
            yield 0, chunk
        yield 0, await generations[0]
        return
    reading = {asyncio.ensure_future(anext(g, None)): i for i, g in enumerate(generations)}
    try:
        while reading:
            for task in (await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, more = reading.pop(task), task.result()
                yield index, more or await generations[index]
                if more:
                    reading[asyncio.ensure_future(anext(generations[index], None))] = index
    finally:
        for task in reading:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


class Addition(NamedTuple):
    """More of a block: "reasoning", "text", or a "call" with its id and name."""

    block: tuple[str, ...]
    text: str


def additions(chunk: lb.Chunk) -> list[Addition]:
    found = [
        Addition((kind,), text) for kind in ("reasoning", "text") if (text := getattr(chunk, kind))
    ]
    return found + [
        Addition(("call", call.id, call.name), call.arguments) for call in chunk.tool_calls
    ]


def timings(result: lb.Result) -> dict[str, dict[str, float]]:
    """The field that every protocol's answer has beside its own."""
    return {"timings": {k: round(v, 6) for k, v in dataclasses.asdict(result.timings).items()}}
