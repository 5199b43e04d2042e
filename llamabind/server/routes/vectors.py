"""/v1/embeddings, /v1/rerank, /classify and /tokenize. Their work blocks, so it runs on threads."""

import base64
import functools
from collections.abc import Callable
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.embed.encoder import Encoder
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import classification, embedding_input, openai_tables
from llamabind.protocols.problems import Problem
from llamabind.server.routes.call import GENERATORS, Answer, Call

MAX_TOKENIZE_BYTES = 4 << 20
MAX_CHARACTERS_PER_TOKEN = 1000
_GROUP_SIZE = 256  # texts in one call of the model; a disconnect stops the work between calls
_TEXT_OVERHEAD = 64  # however short a text is, it costs the model about as much as this many bytes


async def _in_groups(
    call: Call, work: Callable[[list[str]], Any], texts: list[str], query: str = ""
) -> list[Any]:
    rows: list[Any] = []
    extra_size = len(texts) * (_TEXT_OVERHEAD + len(query))
    for start in range(0, len(texts), _GROUP_SIZE):
        try:
            part = functools.partial(work, texts[start : start + _GROUP_SIZE])
            rows.extend(await call.compute(part, extra_size))
        except lb.InvalidInputError as error:
            raise type(error)(
                f"Counting from input {start}: {error}" if start else str(error)
            ) from None
    return rows


def _shorten(encoder: Encoder, what: str, text: str, truncate: bool) -> str:
    """Roughly cut a text that is far too long. The result is still over the limit, for the model to truncate.

    This avoids tokenizing megabytes when the model can read only the first lines.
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
                f"{what} has over {2 * limit} tokens, but the model's limit is {limit}. Shorten it."
            )
        if length == longest:
            raise lb.ContextOverflowError(
                f"{what} is over the limit of {longest:,} characters. Shorten it."
            )
        length = min(4 * length, longest)
    return text


def _fit(encoder: Encoder, texts: list[str], truncate: bool | None) -> list[str]:
    """Return the texts to give the model. One that cannot fit is refused before any is evaluated."""
    fitted, limit = list(texts), encoder.max_tokens
    truncate = encoder._truncates(truncate)  # noqa: SLF001
    for index in sorted(range(len(texts)), key=lambda i: -len(texts[i])):  # the longest first
        what = f"The text at index {index}"
        fitted[index] = text = _shorten(encoder, what, texts[index], truncate)
        # The model checks the first group itself. A text never has more tokens than bytes.
        if not truncate and index >= _GROUP_SIZE and len(checks.utf8(what, text)) > limit:
            count = len(encoder.model.tokenize(text, add_special=True))
            if count > limit:
                raise lb.ContextOverflowError(
                    f"{what} has {count} tokens, but the model's limit is {limit}. "
                    "Shorten it, or pass truncate=True."
                )
    return fitted


def _truncates(call: Call) -> bool | None:
    """The default for the field `truncate`. None leaves it to the model."""
    return embedding_input.asks_to_truncate(call.body) or call.entry.truncate


async def embed(call: Call, fields: Fields, texts: list[str]) -> tuple[list[Any], int]:
    """Return a vector for each text, and the number of tokens that the model read."""
    embedder = await call.model(lb.Embedder)
    options = embedding_input.options(fields, embedder, call.unapplied.add, _truncates(call))
    texts = await call.compute(functools.partial(_fit, embedder, texts, options["truncate"]))
    rows = await _in_groups(call, functools.partial(embedder.embed, **options), texts)
    counting = functools.partial(embedder.count_tokens, prompt_name=options["prompt_name"])
    count = await call.compute(
        lambda: sum(min(n, embedder.max_tokens) for n in map(counting, texts))
    )
    return rows, count


async def embeddings(call: Call) -> Answer:
    fields = await call.fields(openai_tables.EMBEDDINGS)
    packed = fields.one_of("encoding_format", "float", "base64") == "base64"
    texts = embedding_input.texts(fields, "input", fields.take("input", str | list, REQUIRED))
    rows, count = await embed(call, fields, texts)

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
    fields = await call.fields(openai_tables.RERANK)
    query, given = fields.take("query", str, REQUIRED), fields.take("documents", list, REQUIRED)
    given = (d.get("text") if isinstance(d, dict) else d for d in given)
    texts = embedding_input.texts(fields, "documents", given)
    top_n = checks.integer("top_n", fields.take("top_n", int, len(texts)), 1)
    with_text, normalize = fields.take("return_documents", bool), fields.take("normalize", bool)
    reranker = await call.model(lb.Reranker)
    truncate = fields.take("truncate", bool, _truncates(call))

    def fit() -> list[str]:
        _shorten(reranker, "The query", query, truncate=False)
        return _fit(reranker, texts, truncate)

    score = functools.partial(reranker.score, query, normalize=normalize, truncate=truncate)
    fitted = await call.compute(fit)
    scores = await _in_groups(call, score, fitted, query)

    def count_tokens() -> int:
        query_length, lengths = (
            len(reranker.model.tokenize(query)),
            map(len, map(reranker.model.tokenize, fitted)),
        )
        return sum(
            min(query_length + length - 1, reranker.max_tokens) for length in lengths
        )  # a pair has one BOS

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


async def classify(call: Call) -> Answer:
    fields = await call.fields(classification.TABLE)
    texts = embedding_input.texts(fields, "input", fields.take("input", str | list, REQUIRED))
    classifier = await call.model(lb.Classifier)
    options = classification.options(fields, classifier.max_tokens, call.entry.truncate)
    texts = await call.compute(functools.partial(_fit, classifier, texts, options["truncate"]))
    rows = await _in_groups(call, functools.partial(classifier.predict, **options), texts)
    limit = options["max_tokens"] or classifier.max_tokens
    tokens = functools.partial(classifier.model.tokenize, add_special=True, parse_special=False)
    count = await call.compute(lambda: sum(min(len(tokens(text)), limit) for text in texts))
    answer = classification.answer(call.id, call.name, rows, count)
    return await call.encode(len(rows) * (64 + 20 * len(rows[0])), answer)


async def tokenize(call: Call) -> Answer:
    fields = await call.fields(openai_tables.TOKENIZE)
    text = fields.take("content", str, REQUIRED)
    add, parse = fields.take("add_special", bool, False), fields.take("parse_special", bool, False)
    if len(text) > MAX_TOKENIZE_BYTES or len(checks.utf8("content", text)) > MAX_TOKENIZE_BYTES:
        raise Problem(
            413,
            f"content is over the limit of {MAX_TOKENIZE_BYTES:,} bytes. Split it.",
            "request_too_large",
            "content",
        )
    served = await call.model(*GENERATORS, Encoder)
    tokenizer = served if isinstance(served, GENERATORS) else served.model
    tokens = await call.compute(
        lambda: tokenizer.tokenize(text, add_special=add, parse_special=parse)
    )
    return await call.encode(6 * len(tokens), {"tokens": tokens})
