"""Reading a JSON object after `apply_rules`, with errors that name the path of a wrong value."""

from collections.abc import Iterator
from typing import Any

from llamabind.checks import show, whole
from llamabind.protocols.problems import Problem

REQUIRED: Any = object()


class Fields:
    """A JSON object whose keys are taken one by one. Null is the same as absent."""

    def __init__(self, value: Any, where: str = "") -> None:
        if not isinstance(value, dict):
            raise Problem(400, f"{where or 'The body'} must be a JSON object.", param=where or None)
        self._remaining = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{where}." if where else ""

    def refuse(self, key: str, why: str) -> Problem:
        return Problem(400, f"{self._prefix}{key[:100]} {why}.", param=self._prefix + key[:100])

    def has(self, key: str) -> bool:
        return bool(self._remaining.get(key))

    def take(self, key: str, kind: Any = object, default: Any = None) -> Any:
        value = self._remaining.pop(key, default)
        if kind is int:
            value = whole(value)
        if value is REQUIRED:
            raise self.refuse(key, "is required")
        if value is not default and (
            not isinstance(value, kind) or (kind is int and type(value) is bool)
        ):
            raise self.refuse(key, f"has the wrong type: {show(value)}")
        return value

    def inner(self, key: str) -> "Fields":
        return Fields(self.take(key, dict, {}), self._prefix + key)

    def each(self, key: str, items: list[Any]) -> Iterator["Fields"]:
        return (Fields(item, f"{self._prefix}{key}[{i}]") for i, item in enumerate(items))

    def one_of(self, key: str, *values: Any) -> Any:
        """Take a key that must have one of these values. The first is the default."""
        value = self._remaining.pop(key, values[0])
        if value not in values:
            raise self.refuse(key, f"cannot be {show(value)} on this server")
        return value

    def pass_through(self, *keys: str) -> dict[str, Any]:
        """Take keys that the engine accepts under the same names and validates itself."""
        return {key: whole(self._remaining.pop(key)) for key in keys if key in self._remaining}
