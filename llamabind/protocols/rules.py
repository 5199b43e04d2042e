"""Rules that say whether a request's field is applied, reported as not applied, or refused.

A table maps a route's fields to rules. The items of a list follow the rule of the list.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from llamabind.checks import show
from llamabind.protocols.problems import Problem

MAX_NAMED = 50  # fields that are reported for one request


class Simple(enum.Enum):
    """Rules for a field's whole value."""

    APPLIED = enum.auto()  # the handler applies it, or it is our own output that a client sent back
    NO_OP = enum.auto()  # it needs no action: it is a label, or asks for what we always do


APPLIED, NO_OP = Simple.APPLIED, Simple.NO_OP


@dataclass(frozen=True)
class NotApplied:
    """A field that can be ignored, such as a hint or a hosted tool. It is reported to the client.

    An empty or `neutral` value is not reported. False and 0 do not count as empty.
    """

    neutral: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Refused:
    """An unsupported field that would change the answer. Unless it is empty or `neutral`, it is a 400."""

    why: str
    neutral: tuple[Any, ...] = (False,)  # which equals 0


@dataclass(frozen=True)
class Kinds:
    """Objects that are told apart by their "type". One without any is of the `default` kind."""

    rules: Mapping[str, "Rule"]
    default: str | None = None
    unknown: "Rule" = NotApplied()
    by_stem: bool = False  # whether a type may end in a date, which names its version

    def rule_for(self, kind: str) -> "Rule | None":
        stem, _, date = kind.rpartition("_")
        return self.rules.get(stem if self.by_stem and date.isdecimal() else kind)


@dataclass(frozen=True)
class History:
    """Messages, which go to the engine unfiltered. `keys` is used only to report the hints in them."""

    keys: "Rule"


Rule: TypeAlias = Simple | NotApplied | Refused | Kinds | History | Mapping[str, "Rule"]
Table: TypeAlias = dict[str, Rule]
NOT_APPLIED = NotApplied()
ALWAYS_OFF = NotApplied((False,))  # a feature that we lack, so only false is applied
STATELESS = Refused("this server stores nothing, so send the whole conversation")
_DROPPED: Any = object()


def each(rule: Rule, names: str) -> Table:
    """Give the same rule to each of the whitespace-separated names."""
    return dict.fromkeys(names.split(), rule)


def with_foreign_fields_refused(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Make each route refuse the fields that change the answer on other routes, instead of ignoring them."""
    reason = "this route has no such field"
    foreign: Table = {}
    for table in tables.values():
        for name, rule in table.items():
            if isinstance(rule, Refused):
                foreign[name] = rule
            elif not isinstance(rule, NotApplied):
                foreign.setdefault(name, Refused(reason, ()))
    off = "logprobs top_logprobs echo ignore_eos min_tokens frequency_penalty presence_penalty"
    foreign |= each(Refused(reason), off) | {"n": Refused(reason, (1,))}
    foreign |= each(NOT_APPLIED, "metadata stream_options parallel_tool_calls")
    return {route: foreign | table for route, table in tables.items()}


def apply_rules(
    body: dict[str, Any], table: Mapping[str, Rule]
) -> tuple[dict[str, Any], list[str]]:
    """Return the body with only its supported fields, and the names of the fields that are not applied."""
    unapplied: dict[str, None] = {}
    return _apply_rule(body, table, "", unapplied), list(unapplied)


def _apply_rule(value: Any, rule: Rule, name: str, unapplied: dict[str, None]) -> Any:
    if isinstance(rule, History):
        _apply_rule(value, rule.keys, name, unapplied)
    if isinstance(rule, Simple | History):
        return value
    if isinstance(rule, NotApplied | Refused):
        if value not in ("", [], {}, *rule.neutral):
            if isinstance(rule, Refused):
                shown = f" ({show(value)})" if isinstance(value, str | int | float) else ""
                raise Problem(400, f"{name}{shown} is not supported: {rule.why}.", param=name)
            if len(unapplied) < MAX_NAMED:
                unapplied[name] = None
        return _DROPPED
    if isinstance(value, list):
        items = (_apply_rule(v, rule, name, unapplied) if isinstance(v, dict) else v for v in value)
        return [item for item in items if item is not _DROPPED]
    # This is a string in place of a list of parts, or a wrong type that `Fields` will report.
    if not isinstance(value, dict):
        return value
    if isinstance(rule, Kinds):
        kind = value.get("type") or rule.default
        if not isinstance(kind, str):
            if rule.unknown is APPLIED:
                return value
            raise Problem(400, f"{name} needs a type, as a string.", param=name)
        if (own := rule.rule_for(kind)) is None:  # an empty table is a rule too
            own = rule.unknown
        if isinstance(own, Mapping):
            return _apply_rule(value | {"type": kind}, {"type": APPLIED, **own}, name, unapplied)
        shown = name if isinstance(own, History) else f"{name}:{kind[:64]}"
        return _apply_rule(value, own, shown, unapplied)
    kept = {}
    for key, item in value.items():
        if item is not None:
            inner = f"{name}.{key[:64]}" if name else key[:64]
            kept[key] = _apply_rule(item, rule.get(key, NOT_APPLIED), inner, unapplied)
    return {key: item for key, item in kept.items() if item is not _DROPPED}
