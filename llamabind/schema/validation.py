"""Validates values with `jsonschema`, under a time limit.

Without one, `jsonschema` can follow references an exponential number of times. It also matches patterns with `re`,
which can backtrack forever while it holds the GIL, so here the `regex` package matches them.
"""

import copy
import itertools
import json
import operator
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from llamabind.cpu_budget import CpuBudget
from llamabind.schema import limits, pattern_size
from llamabind.schema.traversal import Schema

SECONDS = 0.5  # of CPU time
SECONDS_PER_CHARACTER = 1e-5  # extra time for each character of the value
MAX_PATTERN = 50_000  # characters; `regex` expands each repetition's minimum when it compiles
_CODE_POINT = re.compile(r"\\(?:[ux]\{([0-9a-fA-F]{1,6})\}|.)")  # as JavaScript and Rust write one


class PatternError(ValueError):
    """A pattern cannot be compiled or matched."""


def first_error(value: Any, schema: Schema) -> tuple[ValidationError, list[str | int]] | None:
    """Return the first rule that the value breaks, and the path to that keyword in the schema."""
    return _Validation(value).first_error(schema)


class _Validation:
    """One value's validation, with the time that it has left."""

    def __init__(self, value: Any) -> None:
        self._value = value
        self._seconds = SECONDS + SECONDS_PER_CHARACTER * len(json.dumps(value))
        self._budget = CpuBudget(self._seconds)
        self._originals: dict[str | int, str] = {}  # of the patterns that `_spell_out` replaced

    def first_error(self, schema: Schema) -> tuple[ValidationError, list[str | int]] | None:
        base = validators.validator_for(schema, Draft202012Validator)
        schema = copy.deepcopy(schema)
        for node in limits.reachable(schema):
            node.pop("$schema", None)  # it would switch to a validator without our keywords
            if base is Draft202012Validator:
                _modernize(node)
            if isinstance(node.get("patternProperties"), dict):
                node["patternProperties"] = self._spell_out(node["patternProperties"])
        keywords = {**base.VALIDATORS, "pattern": self._pattern, "multipleOf": _multiple_of}
        keywords["$ref"] = _remembered(keywords["$ref"])
        timed = {name: self._timed(check) for name, check in keywords.items()}
        kind = validators.extend(base, timed)  # type: ignore[no-untyped-call]
        # An empty registry never fetches a reference.
        for error in kind(schema, registry=Registry()).iter_errors(self._value):
            return error, [self._originals.get(step, step) for step in error.absolute_schema_path]
        return None

    def _time_left(self) -> float:
        left = self._budget.left()
        if left <= 0:
            raise TimeoutError(f"it takes over the limit of {self._seconds:.1f} s")
        return left

    def _timed(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._time_left()
            return check(*arguments)

        return timed

    def _pattern(
        self, _: object, pattern: str, value: object, schema: Schema
    ) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _matches(self, pattern: str, text: str) -> bool:
        if pattern_size.longer_than(MAX_PATTERN, pattern, operator.add):
            raise PatternError(f"written out, it is over the limit of {MAX_PATTERN:,} characters")
        try:
            compiled = regex.compile(_CODE_POINT.sub(_as_python, pattern))
            return _search(compiled, text, self._time_left())
        except TimeoutError:
            raise PatternError(f"it takes over the limit of {self._seconds:.1f} s") from None
        except regex.error as error:
            raise PatternError(error) from None

    def _spell_out(self, by_pattern: Schema) -> Schema:
        """`jsonschema` would match these patterns with `re`, so replace each with a list of the matching keys."""
        keys = sorted(set(_keys(self._value)))
        spelled = _Aliased(by_pattern)
        for pattern, subschema in by_pattern.items():
            names = [re.escape(key) for key in keys if self._matches(pattern, key)]
            listed = rf"(?#{len(self._originals)})\A(?:{'|'.join(names or ['(?!)'])})\Z"
            self._originals[listed] = pattern
            spelled[listed] = subschema
        return spelled


def _search(pattern: "regex.Pattern[str]", text: str, seconds: float) -> bool:
    """`regex` counts the CPU time of all threads, so a search that others cut short gets more time."""
    timeout = seconds
    while True:
        began = time.thread_time()
        try:
            return bool(pattern.search(text, timeout=timeout, concurrent=True))
        except TimeoutError:
            if time.thread_time() - began > seconds / 2:
                raise
        timeout *= 2


def _remembered(check: Callable[..., Any]) -> Callable[..., Any]:
    """Cache `$ref` results, or each branch of a recursive union would validate everything below it again."""
    first: dict[tuple[int, int], list[ValidationError]] = {}

    def remembered(validator: object, reference: str, value: object, schema: Schema) -> Any:
        if (key := (id(schema), id(value))) not in first:
            first[key] = list(itertools.islice(check(validator, reference, value, schema), 1))
        return map(ValidationError.create_from, first[key])  # jsonschema adds to an error's path

    return remembered


def _as_python(escape: re.Match[str]) -> str:
    if escape[0] == r"\z":  # older releases of `regex` have only Python's spelling
        return r"\Z"
    return rf"\U{int(escape[1], 16):08x}" if escape[1] else escape[0]


def _modernize(node: Schema) -> None:
    """Update keywords from earlier drafts, which OpenAPI and older generators write without naming a draft."""
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node[bound]


def _multiple_of(
    _: object, step: float, value: object, schema: Schema
) -> Iterator[ValidationError]:
    """Check `multipleOf` in decimal, as JSON is written. In binary, 0.07 is not a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


class _Aliased(dict[str, Any]):
    """A mapping in which a `$ref` still finds the keys that it had before."""

    def __init__(self, before: Schema) -> None:
        self._before = before

    def __missing__(self, key: str) -> Any:
        return self._before[key]


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
