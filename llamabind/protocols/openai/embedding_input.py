"""Translates a request for embeddings into the arguments of `Embedder.embed`."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.protocols.fields import Fields

MAX_TEXTS = 2048
# The values of input_type at Voyage, Cohere and NVIDIA, and the names that checkpoints give prompts.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


def texts(fields: Fields, key: str, given: str | Iterable[Any]) -> list[str]:
    found = [given] if isinstance(given, str) else list(itertools.islice(given, MAX_TEXTS + 1))
    if not 0 < len(found) <= MAX_TEXTS or not all(isinstance(text, str) for text in found):
        advice = "in LangChain, set check_embedding_ctx_length=False"
        raise fields.refuse(
            key, f"must be from 1 to {MAX_TEXTS} strings, and not token ids ({advice})"
        )
    return found


def asks_to_truncate(body: Mapping[str, Any]) -> bool:
    """In vLLM, -1 asks for truncation at the model's limit."""
    return bool(body.get("truncate_prompt_tokens") == -1)


def options(
    fields: Fields,
    embedder: "lb.Embedder",
    not_applied: Callable[[list[str]], object],
    truncate: bool | None = None,
) -> dict[str, Any]:
    """`truncate` applies where the request does not say."""
    size = checks.integer(
        "dimensions", fields.take("dimensions", int, embedder.dim), 1, embedder.dim
    )
    return {
        "dimensions": None if size == embedder.dim else size,
        "normalize": fields.take("normalize", bool),
        "truncate": fields.take("truncate", bool, truncate),
        "prompt_name": _prompt_name(fields, embedder.prompts, not_applied),
    }


def _prompt_name(
    fields: Fields, prompts: Mapping[str, str], not_applied: Callable[[list[str]], object]
) -> str | None:
    """The `prompt_name` for `Embedder.embed`, from that field or from `input_type`."""
    name, kind = fields.take("prompt_name", str), fields.take("input_type", str)
    if name is not None and kind is not None:
        raise fields.refuse("input_type", "cannot be given together with prompt_name")
    if kind is None:
        return None if name is None else str(name)
    if not prompts:  # some clients always send it, and this model embeds every kind of text alike
        not_applied(["input_type"])
        return None
    synonyms = next((names for names in _SYNONYMS if kind in names), ())
    known = [each for each in (kind, *synonyms) if each in prompts]
    if not known:
        raise fields.refuse("input_type", f"must be one of {', '.join(prompts)} for this model")
    return str(next((each for each in known if prompts[each]), known[0]))
