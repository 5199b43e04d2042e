"""Builds tool definitions from OpenAI's dictionaries or from typed functions."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llamabind import checks
from llamabind.chat.tools.tool_parameters import without_booleans
from llamabind.errors import InvalidInputError
from llamabind.keyword_hints import is_callable
from llamabind.schema import limits, traversal

MAX_TOOLS = 256
NAME = re.compile(r"[\w.:-]{1,128}")


def check(given: object) -> list[dict[str, Any]]:
    tools = checks.items("tools", given, "dicts or functions")
    checks.integer("The number of tools", len(tools), 0, MAX_TOOLS)
    copier = checks.Copier("tools", traversal.MAX_BYTES)
    functions = [
        _check(i, _describe(tool) if is_callable(tool) else tool, copier)
        for i, tool in enumerate(tools)
    ]
    if len({function["name"] for function in functions}) < len(functions):
        raise InvalidInputError("Two tools have the same name. Rename one.")
    checks.integer("The size of tools in bytes", len(json.dumps(functions)), 0, traversal.MAX_BYTES)
    return [{"type": "function", "function": function} for function in functions]


def _check(index: int, tool: Any, copier: checks.Copier) -> dict[str, Any]:
    where = f"tools[{index}]"
    if not (
        isinstance(tool, Mapping)
        and tool.get("type", "function") == "function"
        and isinstance(tool.get("function"), Mapping)
    ):
        raise InvalidInputError(
            f"{where} must be a function, or {{'type': 'function', 'function': {{...}}}}."
        )
    function = {k: v for k, v in copier.copy(where, tool["function"]).items() if v is not None}
    if not isinstance(function.get("name"), str) or not NAME.fullmatch(function["name"]):
        raise InvalidInputError(f"{where} needs a name of up to 128 letters, digits and '_.:-'.")
    for key, value in function.items():
        kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
        kind = kinds[checks.choice(f"A key of {where}", key, kinds)]
        if not isinstance(value, kind):
            raise checks.wrong_type(f"The {key} of {where}", value, f"a {kind.__name__}")
    function["parameters"] = without_booleans(
        function.get("parameters") or {"type": "object", "properties": {}}
    )
    if function["parameters"].setdefault("type", "object") != "object":
        raise InvalidInputError(f"The parameters of {where} must have the type 'object'.")
    limits.check_tool(f"The schema of {where}", function["parameters"])
    return function


def _describe(function: Callable[..., Any]) -> dict[str, Any]:
    from llamabind.chat.tools import callables  # slow to import

    tool = callables.resolve(function)
    parameters = dict(tool.schema)
    description = parameters.pop("description", None)
    return {"function": {"name": tool.name, "description": description, "parameters": parameters}}
