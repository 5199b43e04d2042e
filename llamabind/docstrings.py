"""Sharing the descriptions of keywords, so that `help()` shows every option that a call takes."""

import re
import textwrap
from collections.abc import Callable
from typing import TypeVar, is_typeddict

T = TypeVar("T")
_LEADING = ("source", "model_or_source")  # each callable describes its own


def also_takes(*others: object) -> Callable[[T], T]:
    """Append the `Args:` of others to those that end the decorated object's docstring."""

    def decorate(documented: T) -> T:
        if documented.__doc__:  # python -OO drops them
            summary, own = _split(documented)
            borrowed = [entry for other in others for entry in _split(other)[1]]
            borrowed = [entry for entry in borrowed if entry.partition(":")[0] not in _LEADING]
            listed = textwrap.indent("\n".join(own + borrowed), "    ")
            documented.__doc__ = f"{summary}Args:\n{listed}"
        return documented

    return decorate


def _split(documented: object) -> tuple[str, list[str]]:
    """What precedes `Args:`, and the entry for each argument."""
    if is_typeddict(documented):
        hints = documented.__annotations__.items()
        entries = (f"{name}: {hint.__metadata__[-1].documentation}" for name, hint in hints)
        return "", [textwrap.fill(entry, 100, subsequent_indent="    ") for entry in entries]
    first, _, rest = (documented.__doc__ or "").partition("\n")
    summary, _, listed = f"{first}\n{textwrap.dedent(rest)}".partition("Args:\n")
    return summary, re.split(r"\n(?=\w)", textwrap.dedent(listed).strip())
