"""A streaming endpoint in your own service. Run: uvicorn fastapi_service:app"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse

import llamabind as lb


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with lb.Engine("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", max_queue=100) as app.state.llm:
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/ask")
async def ask(request: Request, question: str) -> StreamingResponse:
    try:
        reply = request.app.state.llm.chat(question, timeout=120)
        first = await anext(reply, lb.Chunk())  # so that a refusal can still set the status
    except lb.OverloadedError as error:
        raise HTTPException(429, str(error)) from None
    except lb.InvalidInputError as error:
        raise HTTPException(400, str(error)) from None

    async def text() -> AsyncIterator[str]:
        # When the client disconnects this task is cancelled, and leaving the block frees the slot.
        async with reply:
            yield first.text
            async for chunk in reply:
                yield chunk.text

    return StreamingResponse(text(), media_type="text/plain")


@app.get("/stats")
async def stats(request: Request) -> lb.Stats:
    return request.app.state.llm.stats()
