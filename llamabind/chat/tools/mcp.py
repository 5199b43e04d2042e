"""An MCP server's tools."""

import functools
import json
from collections.abc import Callable
from typing import Any

from llamabind import checks
from llamabind.chat.tools.callables import Tool
from llamabind.chat.tools.definitions import MAX_TOOLS
from llamabind.chat.tools.run_tools import Parts
from llamabind.errors import InvalidInputError


async def mcp_tools(session: Any) -> list[Callable[..., Any]]:
    """The tools of an MCP server, for `tools=` and for `arun_tools`.

    Args:
        session: An initialized `mcp.ClientSession`. It must stay open while the tools are used.
    """
    if not hasattr(session, "list_tools"):
        raise checks.wrong_type("session", session, "an mcp.ClientSession")

    from mcp.types import PaginatedRequestParams

    tools: list[Callable[..., Any]] = []
    cursor, seen = None, set[str | None]()
    while cursor not in seen:  # so None ends it, and so does a server that goes in a circle
        seen.add(cursor)
        page = _plain(await session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
        for entry in page["tools"]:
            schema = entry["inputSchema"] | {"description": entry.get("description")}
            run = functools.partial(_call, session, entry["name"])
            tools.append(Tool(entry["name"], schema, json.loads, run, True))
        if len(seen) > 100 * MAX_TOOLS:
            raise InvalidInputError(
                f"The MCP server lists over {100 * MAX_TOOLS:,} pages of tools."
            )
        cursor = page.get("nextCursor")
    return tools


def _plain(message: Any) -> Any:
    """With the protocol's own names, which releases of the package spell differently."""
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _call(session: Any, name: str, arguments: dict[str, Any]) -> str | Parts:
    result = _plain(await session.call_tool(name, arguments))
    parts = Parts(map(_part, result.get("content", [])))
    if not parts and "structuredContent" in result:
        parts.append(_text(json.dumps(result["structuredContent"], ensure_ascii=False)))
    if result.get("isError"):
        parts.insert(0, _text("Error:"))
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _part(block: dict[str, Any]) -> dict[str, Any]:
    block = block.get("resource", block)
    kind, data = block.get("mimeType", ""), block.get("data") or block.get("blob")
    if data and kind.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    if data and kind.startswith("audio/"):
        return {"type": "input_audio", "input_audio": {"data": data}}
    if "text" in block:
        return _text(block["text"])
    return _text(
        json.dumps(block | ({"blob": "(binary, left out)"} if data else {}), ensure_ascii=False)
    )
