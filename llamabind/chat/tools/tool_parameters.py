"""Adapts a tool's parameters where llama.cpp or a template departs from JSON Schema."""

import copy
import functools
from typing import Any

from llamabind.chat.reply.bare_values import ALL_TYPES, OtherTypes, type_of
from llamabind.schema.limits import reachable
from llamabind.schema.references import References, inlined
from llamabind.schema.traversal import Schema, branches, mapped, merged, typed, walk, without

Tools = list[dict[str, Any]]
_TAKE_BOOLEANS = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")


def without_booleans(node: Any) -> Any:
    """Replace the schemas `true` and `false` with equivalent objects, since templates and llama.cpp reject them."""
    if not isinstance(node, dict):
        return {} if node is True else {"not": {}} if node is False else node
    usual = {k: v for k, v in node.items() if k in _TAKE_BOOLEANS and isinstance(v, bool)}
    return mapped(node, without_booleans) | usual


def simplified(tools: Tools) -> Tools:
    """Simplify tools for a template that shows only plain types and enums. Do not use the result for a grammar.

    References are inlined, and "X or null" becomes X with OpenAPI's `nullable`.
    """
    tools = copy.deepcopy(tools)
    for function in (tool["function"] for tool in tools):
        schema = inlined(function["parameters"])
        points_into_a_union = any("Of/" in typed(node, "$ref", str) for _, node in walk(schema))
        function["parameters"] = schema if points_into_a_union else _flat(schema)
    return tools


def _flat(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    node = mapped(node, _flat)
    for keyword in ("anyOf", "oneOf", "allOf"):
        listed = typed(node, keyword, list)
        parts = [x for x in listed if not isinstance(x, dict) or _own_types(x) != {"null"}]
        if not parts or not all(isinstance(part, dict) for part in parts):
            continue
        rest = without(node, keyword) | ({"nullable": True} if parts != listed else {})
        if len(parts) == 1 or keyword == "allOf":
            node = merged(functools.reduce(merged, parts), rest)
        elif all(part.keys() <= {"enum", "type", "title"} and _values(part) for part in parts):
            node = {"enum": [value for part in parts for value in _values(part)]} | rest
    if "const" in node:
        node["enum"] = [node.pop("const")]
    kinds = _own_types(node) | set(map(str, typed(node, "type", list)))
    if len(others := kinds - {"null"}) == 1:
        if not isinstance(node.get("type"), str):
            [node["type"]] = others
        if others != kinds:
            node["nullable"] = True
    return node


def with_open_objects(tools: Tools) -> Tools:
    """Let a nested object that lists no properties have any. llama.cpp would allow only {}.

    llama.cpp also ignores `prefixItems` next to `items`, so in that case each item may match any of those schemas.
    """
    tools = copy.deepcopy(tools)
    for schema in (tool["function"]["parameters"] for tool in tools):
        for node in reachable(schema):
            if node is not schema and node.get("properties") == {}:
                node.setdefault("additionalProperties", True)
            if typed(node, "prefixItems", list) and typed(node, "items", dict):
                node["items"] = {"anyOf": [*node["prefixItems"], node["items"]]}
    return tools


def other_types(tools: Tools) -> dict[str, OtherTypes]:
    found: dict[str, OtherTypes] = {}
    for function in (tool["function"] for tool in tools):
        if isinstance(named := function["parameters"].get("properties"), dict):
            references = References(function["parameters"])
            found[function["name"]] = {k: _types(v, references) for k, v in named.items()}
    return found


def _types(schema: object, references: References) -> frozenset[str]:
    names: set[str] = set()
    todo, seen = [schema], set()
    for node in todo:
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            own, parts = _own_types(node), branches(node) + references.targets(node)
            names |= own if own or parts else ALL_TYPES
            todo += [] if own else parts
    return ALL_TYPES & names


def _own_types(node: Schema) -> set[str]:
    if values := _values(node):
        return set(map(type_of, values))
    kind = node.get("type")
    return {kind} if isinstance(kind, str) else set(map(str, typed(node, "type", list)))


def _values(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else list(typed(node, "enum", list))
