"""/v1/embeddings, /v1/rerank and /tokenize. Their work blocks, so it runs on threads."""

import asyncio
import base64
import functools
from collections.abc import Callable
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.server.call import GENERATORS, Answer, Call
from llamabind.server.fields import REQUIRED

MAX_TEXTS = 2048
_SLICE = 256  # a disconnect stops the work between slices


async def _each(work: Callable[[list[str]], Any], texts: list[str]) -> list[Any]:
    rows: list[Any] = []
    for start in range(0, len(texts), _SLICE):
        try:
            rows.extend(await asyncio.to_thread(work, texts[start : start + _SLICE]))
        except lb.InvalidInputError as error:
            raise type(error)(
                f"Counting from input {start}: {error}" if start else str(error)
            ) from None
    return rows


def _texts(call: Call, key: str, given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not 0 < len(texts) <= MAX_TEXTS or not all(isinstance(text, str) for text in texts):
        advice = "LangChain sends text with check_embedding_ctx_length=False"
        raise call.fields.refuse(
            key, f"must be from 1 to {MAX_TEXTS} strings, and not token ids ({advice})"
        )
    return list(texts)


async def embeddings(call: Call) -> Answer:
    fields = call.fields
    texts = _texts(call, "input", fields.take("input", str | list, REQUIRED))
    packed, truncate = (
        fields.one_of("encoding_format", "float", "base64") == "base64",
        fields.take("truncate", bool, False),
    )
    embedder = await call.model(lb.Embedder)
    fields.one_of("dimensions", embedder.dim)
    fields.done("user")
    rows = await _each(functools.partial(embedder.embed, truncate=truncate), texts)
    count = await asyncio.to_thread(
        lambda: sum(min(embedder.count_tokens(t), embedder.max_tokens) for t in texts)
    )
    vectors = (
        base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
        for row in rows
    )
    data = [
        {"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)
    ]
    return {
        "object": "list",
        "model": call.name,
        "data": data,
        "usage": {"prompt_tokens": count, "total_tokens": count},
    }


async def rerank(call: Call) -> Answer:
    fields = call.fields
    query, given = fields.take("query", str, REQUIRED), fields.take("documents", list, REQUIRED)
    texts = _texts(call, "documents", [d.get("text") if isinstance(d, dict) else d for d in given])
    top_n = checks.integer("top_n", fields.take("top_n", int, len(texts)), 1)
    with_text, truncate = (
        fields.take("return_documents", bool),
        fields.take("truncate", bool, False),
    )
    fields.done()
    scores = await _each(
        functools.partial((await call.model(lb.Reranker)).score, query, truncate=truncate), texts
    )
    results = [
        {
            "index": i,
            "relevance_score": float(scores[i]),
            **({"document": {"text": texts[i]}} if with_text else {}),
        }
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])[:top_n]
    ]
    return {"object": "list", "model": call.name, "results": results}


async def tokenize(call: Call) -> Answer:
    fields = call.fields
    text = fields.take("content", str, REQUIRED)
    add, parse = fields.take("add_special", bool, False), fields.take("parse_special", bool, False)
    fields.done()
    served = await call.model(*GENERATORS, lb.Embedder, lb.Reranker)
    if isinstance(served, GENERATORS):
        return {"tokens": await asyncio.to_thread(served._tokenize, text, add, parse)}
    return {
        "tokens": await asyncio.to_thread(
            served.model.tokenize, text, add_special=add, parse_special=parse
        )
    }
