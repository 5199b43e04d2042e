"""Where upstream reads a tool's parameters otherwise than JSON Schema does."""

import copy
from typing import Any

from llamabind.chat.reply.bare_values import ALL_TYPES, OtherTypes, type_of
from llamabind.schema.limits import References, reachable
from llamabind.schema.traversal import Schema

Tools = list[dict[str, Any]]


def with_open_objects(tools: Tools) -> Tools:
    """An inner object that names no property takes any. Upstream would allow only {}."""
    tools = copy.deepcopy(tools)
    for schema in (tool["function"]["parameters"] for tool in tools):
        for node in reachable(schema):
            if node is not schema and node.get("properties") == {}:
                node.setdefault("additionalProperties", True)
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
        if node is True:
            return ALL_TYPES
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            own, branches = _own_types(node), _listed(node, "anyOf", "oneOf", "allOf")
            branches += references.targets(node)
            names |= own if own or branches else ALL_TYPES
            todo += [] if own else branches
    return ALL_TYPES & names


def _own_types(node: Schema) -> set[str]:
    if values := [node["const"]] if "const" in node else _listed(node, "enum"):
        return set(map(type_of, values))
    kind = node.get("type")
    return {kind} if isinstance(kind, str) else set(map(str, _listed(node, "type")))


def _listed(node: Schema, *keywords: str) -> list[object]:
    return [item for key in keywords if isinstance(node.get(key), list) for item in node[key]]
