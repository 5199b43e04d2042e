"""Which of a checkpoint's named prompts a request for embeddings asks for."""

from collections.abc import Callable, Mapping

from llamabind.protocols.fields import Fields

# The values of input_type at Voyage, Cohere and NVIDIA, and the names that checkpoints give prompts.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


def prompt_name(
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
