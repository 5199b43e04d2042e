"""Adapts tools for a template that writes schemas in its own notation and omits parts of them.

The omitted parts are added to the tool's description as JSON, so that calls can keep the model's format.
"""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from llamabind.schema.traversal import typed, walk, without

Tools = list[dict[str, Any]]
Hidden = set[tuple[int, str | None]]  # a tool's index, and a parameter's name or None for the rest


def hidden(tools: Tools, render: Callable[[Tools], str]) -> Hidden:
    """Find what the template omits, by rendering a copy with numbered markers in descriptions, enums and objects."""
    tools, owners = copy.deepcopy(tools), list[tuple[int, str | None]]()

    def mark(owner: tuple[int, str | None]) -> str:
        owners.append(owner)
        return f"mark{len(owners) - 1}x"

    for index, schema in enumerate(tool["function"]["parameters"] for tool in tools):
        named = typed(schema, "properties", dict)
        nodes = [(name, node) for name, own in named.items() for _, node in walk(own)]
        schema.pop("properties", None)
        nodes += [(None, node) for _, node in walk(schema)]
        for name, node in nodes:
            if node.get("description"):
                node["description"] = mark((index, name))
            if typed(node, "enum", list):
                node["enum"] = [*node["enum"], mark((index, name))]
            if inner := typed(node, "properties", dict):
                node["properties"] = inner | {mark((index, name)): {"type": "string"}}
        schema["properties"] = named
    shown = set(map(int, re.findall(r"mark(\d+)x", render(tools))))
    return {owner for number, owner in enumerate(owners) if number not in shown}


def described(tools: Tools, hidden: Hidden) -> Tools:
    tools = copy.deepcopy(tools)
    for index in {index for index, _ in hidden}:
        function = tools[index]["function"]
        schema = function["parameters"]
        lost = without(schema, "properties", "required", "type") if (index, None) in hidden else {}
        if named := {
            k: v for k, v in typed(schema, "properties", dict).items() if (index, k) in hidden
        }:
            lost["properties"] = named
        note = f"More on its parameters, as JSON Schema: {json.dumps(lost, ensure_ascii=False)}"
        function["description"] = f"{function.get('description', '')} {note}".lstrip()
    return tools
