"""A streaming endpoint in your own service. Run: uvicorn fastapi_service:app"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

import llamabind as lb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
STATUSES = {lb.InvalidInputError: 400, lb.OverloadedError: 429, lb.DeadlineError: 504}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with lb.Engine(MODEL, max_queue=100) as app.state.llm:
        yield


app = FastAPI(lifespan=lifespan)


async def first_chunk(request: Request, reply: lb.Generation) -> lb.Chunk:
    """Wait for the first chunk, and watch for a disconnect. Starlette does so only once a response starts."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        reply.cancel()

    watcher = asyncio.create_task(cancel_on_disconnect())
    try:
        return await anext(reply, lb.Chunk())
    finally:
        watcher.cancel()


@app.get("/ask")
async def ask(request: Request, question: str, seconds: float = 120) -> StreamingResponse:
    try:
        reply = request.app.state.llm.chat(question, timeout=min(seconds, 120))
        first = await first_chunk(request, reply)  # so that an error can still set the status
    except lb.Error as error:
        status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 503)
        raise HTTPException(status, str(error)) from None

    async def text() -> AsyncIterator[str]:
        # When the client disconnects this task is cancelled, and leaving the block frees the slot.
        async with reply:
            yield first.text
            try:
                async for chunk in reply:
                    yield chunk.text
            except lb.Error as error:  # the status has been sent, so the text must say it
                yield f"\n[The answer was cut short: {type(error).__name__}]"

    return StreamingResponse(text(), media_type="text/plain")


@app.get("/stats")
async def stats(request: Request) -> lb.Stats:
    return request.app.state.llm.stats()
