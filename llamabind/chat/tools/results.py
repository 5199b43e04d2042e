"""Converts a tool's return value to the content of a message."""

import json
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
import pydantic_core

from llamabind.errors import ToolError


class Parts(list[dict[str, Any]]):
    """A result that is already a message's content."""


def content_of(result: Any) -> str | Parts:
    if isinstance(result, str | Parts):
        return result
    plain = pydantic_core.to_jsonable_python(
        _labelled(result), fallback=lambda value: _labelled(_data(value))
    )
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _labelled(value: Any) -> Any:
    """Convert what pydantic takes for a plain type: named tuples, and pandas' missing date."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _labelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return list(map(_labelled, value))
    return None if isinstance(value, datetime) and value != value else value


def _data(value: Any) -> Any:
    """Convert a type that pydantic does not know. We avoid `repr`, because it may leave out data."""
    kind = type(value)
    if hasattr(kind, "to_csv") and hasattr(kind, "index"):  # pandas; its labels are data too
        is_counted = value.index.name is None and list(value.index) == list(range(len(value)))
        return value.to_csv(index=not is_counted, lineterminator="\n")
    if issubclass(kind, np.ndarray | np.generic):  # `tolist` would lose units and names
        if value.dtype.kind in "mM" and np.datetime_data(value.dtype)[0] == "ns":
            return value.astype(f"{value.dtype.kind}8[us]").tolist()
        if fields := value.dtype.names:
            return list(value) if value.ndim else {name: value[name] for name in fields}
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
