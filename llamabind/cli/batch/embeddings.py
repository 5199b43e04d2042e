"""OpenAI's batch lines for /v1/embeddings."""

import contextlib
from collections.abc import Iterable, Iterator

import llamabind as lb
from llamabind.cli.batch.reader import Line
from llamabind.cli.batch.writer import Record
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import embedding_input, openai_tables
from llamabind.protocols.problems import Problem
from llamabind.protocols.rules import apply_rules


def is_for_embeddings(line: Line) -> bool:
    with contextlib.suppress(lb.InvalidInputError, RecursionError):
        return line.parse().get("url") == "/v1/embeddings"
    return False


def answers(embedder: lb.Embedder, lines: Iterable[Line]) -> Iterator[tuple[Line, Record]]:
    for line in lines:
        record: Record = {}
        try:
            _answer(embedder, line, record)
        except (lb.InvalidInputError, Problem, RecursionError) as error:
            record["error"] = str(error)
        yield line, record


def _answer(embedder: lb.Embedder, line: Line, record: Record) -> None:
    given = Fields(line.parse())
    record["id"] = record["custom_id"] = given.take("custom_id")
    if given.take("url") != "/v1/embeddings":
        raise given.refuse("url", "must be /v1/embeddings, as on the first line")
    sent = given.take("body", dict, REQUIRED)
    body, not_applied = apply_rules(sent, openai_tables.EMBEDDINGS)
    fields = Fields(body, "body")
    texts = fields.take("input", str | list, REQUIRED)
    truncate = embedding_input.asks_to_truncate(sent)
    options = embedding_input.options(fields, embedder, not_applied.extend, truncate)
    vectors = embedder.embed([texts] if isinstance(texts, str) else texts, **options)
    record["embeddings"] = vectors.tolist()
    if fields.take("encoding_format", str, "float") != "float":
        not_applied.append("encoding_format")
    if not_applied:
        record["not_applied"] = not_applied
