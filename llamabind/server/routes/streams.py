"""Reading several generations at once."""

import asyncio
from collections.abc import AsyncIterator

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
