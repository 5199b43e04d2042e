"""/v1/embeddings, /v1/rerank and /tokenize. Their work blocks, so it runs on threads."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai.embedding_prompt import prompt_name
from llamabind.protocols.problems import Problem
from llamabind.server.routes.call import Answer, Call

MAX_TEXTS = 2048
MAX_TOKENIZE_BYTES = 4 << 20
MAX_CHARACTERS_PER_TOKEN = 1000
_SLICE = 256  # a disconnect stops the work between slices
_TEXT_OVERHEAD = 64  # however short a text is, it costs the model about as much as this many bytes
Encoder = lb.Embedder | lb.Reranker


async def _each(
    call: Call, work: Callable[[list[str]], Any], texts: list[str], query: str = ""
) -> list[Any]:
    rows: list[Any] = []
    extra_size = len(texts) * (_TEXT_OVERHEAD + len(query))
    for start in range(0, len(texts), _SLICE):
        try:
            part = functools.partial(work, texts[start : start + _SLICE])
            rows.extend(await call.compute(part, extra_size))
        except lb.InvalidInputError as error:
            raise type(error)(
                f"Counting from input {start}: {error}" if start else str(error)
            ) from None
    return rows


def _shorten(encoder: Encoder, what: str, text: str, truncate: bool) -> str:
    """The text, or if it is far too long the part of it that would be kept, which is too long still.

    That spares tokenizing megabytes of which the model can read only the first lines.
    """
    limit = encoder.max_tokens
    length, longest = 16 * limit, MAX_CHARACTERS_PER_TOKEN * limit
    keeps_end = encoder.model.metadata.get("llamabind.truncates_left")
    while length < len(text):
        part = text[-length:] if keeps_end else text[:length]
        checks.utf8(what, part)
        # Twice the limit, so that the cut changes none of the tokens that the model reads.
        if len(encoder.model.tokenize(part, add_special=False)) > 2 * limit:
            if truncate:
                return part
            raise lb.ContextOverflowError(
                f"{what} has over {2 * limit} tokens, and the model takes {limit}. Shorten it."
            )
        if length == longest:
            raise lb.ContextOverflowError(
                f"{what} is over the limit of {longest:,} characters. Shorten it."
            )
        length = min(4 * length, longest)
    return text


def _fit(encoder: Encoder, texts: list[str], truncate: bool) -> list[str]:
    """The texts to give the model. One that cannot fit is refused before any is evaluated."""
    fitted, limit = list(texts), encoder.max_tokens
    for index in sorted(range(len(texts)), key=lambda i: -len(texts[i])):  # the likeliest first
        what = f"The text at index {index}"
        fitted[index] = text = _shorten(encoder, what, texts[index], truncate)
        # The model refuses in time within its first slice, and a token takes at least a byte.
        if not truncate and index >= _SLICE and len(checks.utf8(what, text)) > limit:
            count = len(encoder.model.tokenize(text, add_special=True))
            if count > limit:
                raise lb.ContextOverflowError(
                    f"{what} has {count} tokens, and the model takes {limit}. "
                    "Shorten it, or pass truncate=True."
                )
    return fitted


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
    normalize = fields.take("normalize", bool)
    embedder = await call.model(lb.Embedder)
    name = prompt_name(fields, embedder.prompts, call.unapplied.add)
    dimensions = checks.integer(
        "dimensions", fields.take("dimensions", int, embedder.dim), 1, embedder.dim
    )
    texts = await call.compute(functools.partial(_fit, embedder, texts, truncate))
    rows = await _each(
        call,
        functools.partial(
            embedder.embed,
            normalize=normalize,
            truncate=truncate,
            prompt_name=name,
            dimensions=None if dimensions == embedder.dim else dimensions,
        ),
        texts,
    )
    count = await call.compute(
        lambda: sum(
            min(embedder.count_tokens(t, prompt_name=name), embedder.max_tokens) for t in texts
        )
    )

    def item(index: int) -> dict[str, Any]:
        row = rows[index]
        vector = base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
        return {"object": "embedding", "index": index, "embedding": vector}

    answer = {
        "object": "list",
        "model": call.name,
        "data": [functools.partial(item, index) for index in range(len(rows))],
        "usage": {"prompt_tokens": count, "total_tokens": count},
    }
    return await call.encode((6 if packed else 20) * len(rows) * len(rows[0]), answer)


async def rerank(call: Call) -> Answer:
    fields = call.fields
    query, given = fields.take("query", str, REQUIRED), fields.take("documents", list, REQUIRED)
    given = given[: MAX_TEXTS + 1]  # one more is enough to be refused
    texts = _texts(call, "documents", [d.get("text") if isinstance(d, dict) else d for d in given])
    top_n = checks.integer("top_n", fields.take("top_n", int, len(texts)), 1)
    with_text, truncate = (
        fields.take("return_documents", bool),
        fields.take("truncate", bool, False),
    )
    normalize = fields.take("normalize", bool)
    reranker = await call.model(lb.Reranker)

    def fit() -> list[str]:
        _shorten(reranker, "The query", query, truncate=False)
        return _fit(reranker, texts, truncate)

    score = functools.partial(reranker.score, query, normalize=normalize, truncate=truncate)
    fitted = await call.compute(fit)
    scores = await _each(call, score, fitted, query)

    def count_tokens() -> int:
        own, lengths = (
            len(reranker.model.tokenize(query)),
            map(len, map(reranker.model.tokenize, fitted)),
        )
        return sum(min(own + length - 1, reranker.max_tokens) for length in lengths)  # one start

    count = await call.compute(count_tokens)
    results = [
        {
            "index": i,
            "relevance_score": float(scores[i]),
            **({"document": {"text": texts[i]}} if with_text else {}),
        }
        for i in sorted(range(len(texts)), key=lambda i: -scores[i])[:top_n]
    ]
    size = 64 * len(results) + (sum(map(len, texts)) if with_text else 0)
    usage = {"prompt_tokens": count, "total_tokens": count}
    answer = {"object": "list", "model": call.name, "results": results, "usage": usage}
    return await call.encode(size, answer)


async def tokenize(call: Call) -> Answer:
    fields = call.fields
    text = fields.take("content", str, REQUIRED)
    add, parse = fields.take("add_special", bool, False), fields.take("parse_special", bool, False)
    if len(text) > MAX_TOKENIZE_BYTES or len(checks.utf8("content", text)) > MAX_TOKENIZE_BYTES:
        raise Problem(
            413,
            f"content is over the limit of {MAX_TOKENIZE_BYTES:,} bytes. Split it.",
            "request_too_large",
            "content",
        )
    tokens = await call.tokenize(text, add, parse)
    return await call.encode(6 * len(tokens), {"tokens": tokens})
