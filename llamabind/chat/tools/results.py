"""Converts a tool's return value to the content of a message."""

import json
from collections.abc import Collection, Iterable
from numbers import Number
from types import SimpleNamespace
from typing import Any

import pydantic_core

from llamabind.errors import ToolError


class Parts(list[dict[str, Any]]):
    """A result that is already a message's content."""


def content_of(result: Any) -> str | Parts:
    if isinstance(result, str | Parts):
        return result
    plain = pydantic_core.to_jsonable_python(result, fallback=_data)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _data(value: Any) -> Any:
    """Convert a type that pydantic does not know. We avoid `repr`, because it may leave out data."""
    kind = type(value)
    if hasattr(kind, "to_csv") and hasattr(kind, "index"):  # pandas; its labels are data too
        is_counted = value.index.name is None and list(value.index) == list(range(len(value)))
        return value.to_csv(index=not is_counted, lineterminator="\n")
    for method in ("to_dicts", "to_pylist", "_asdict", "tolist", "to_list", "to_dict"):
        if hasattr(kind, method):  # Polars, Arrow, SQLAlchemy, NumPy and others
            return getattr(value, method)()
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):
        names = list(value.keys())
        is_unique = len(set(names)) == len(names)  # a join's columns may share a name
        return dict(value) if is_unique else list(zip(names, value, strict=True))
    has_text = any("__str__" in vars(base) for base in kind.__mro__[:-1])
    if isinstance(value, Collection) or (isinstance(value, Iterable) and not has_text):
        return list(value)
    # The repr of these has every field that is meant to be shown.
    if has_text or isinstance(value, Number | SimpleNamespace) or hasattr(kind, "__attrs_attrs__"):
        return str(value)
    raise ToolError(
        f"the tool returned a {kind.__name__}, which has no JSON form. "
        "It must return text, JSON values, a dataclass or a pydantic model."
    )
