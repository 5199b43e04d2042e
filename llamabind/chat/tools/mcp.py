"""Makes the tools of an MCP server available to a model."""

import contextlib
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any

from llamabind import checks
from llamabind.chat.tools.callables import Tool
from llamabind.chat.tools.definitions import MAX_TOOLS, NAME
from llamabind.chat.tools.results import Parts
from llamabind.errors import InvalidInputError

# Any other format would fail every later turn, once it is in the history.
_IMAGES = {f"image/{x}" for x in ("png", "jpeg", "jpg", "gif", "webp", "bmp", "tiff")}
_AUDIO = {f"audio/{x}" for x in ("wav", "x-wav", "wave", "mpeg", "mp3", "flac", "x-flac")}


async def mcp_tools(session: Any) -> list[Callable[..., Any]]:
    """Return the tools of an MCP server, for `tools=` and for `arun_tools`.

    Args:
        session: A connected `mcp.Client` or an initialized `mcp.ClientSession`. It must stay open
            while the tools are used.
    """
    if not hasattr(session, "list_tools"):
        raise checks.wrong_type("session", session, "an mcp.Client or an mcp.ClientSession")
    entries = await _listed(session)
    taken = {entry["name"] for entry in entries}
    tools: list[Callable[..., Any]] = []
    for entry in entries:
        schema = entry["inputSchema"] | {"description": entry.get("description")}
        run = functools.partial(_call, session, entry["name"])
        tools.append(Tool(_name(entry["name"], taken), schema, json.loads, run, True))
    return tools


async def _listed(session: Any) -> list[dict[str, Any]]:
    from mcp.types import PaginatedRequestParams

    takes_params = "params" in inspect.signature(session.list_tools).parameters
    entries, cursor, seen = [], None, set[str | None]()
    while cursor not in seen:  # stops at None, and also if the server repeats a cursor
        seen.add(cursor)
        if len(seen) > 100 * MAX_TOOLS:
            raise InvalidInputError(
                f"The MCP server lists over {100 * MAX_TOOLS:,} pages of tools."
            )
        where = (
            {"params": PaginatedRequestParams(cursor=cursor)}
            if takes_params
            else {"cursor": cursor}
        )
        page = _plain(await session.list_tools(**where))
        entries += page["tools"]
        cursor = page.get("nextCursor")
    return entries


def _name(name: str, taken: set[str]) -> str:
    """Return the name if it is a valid tool name, or else a similar one that no other tool has."""
    if NAME.fullmatch(name):
        return name
    name = "".join(c if NAME.fullmatch(c) else "_" for c in name)[:100]
    while not name or name in taken:
        name += "_"
    taken.add(name)
    return name


def _plain(message: Any) -> Any:
    """Dump a message with the protocol's field names, because the Python names differ between releases of `mcp`."""
    return message.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _call(session: Any, name: str, arguments: dict[str, Any]) -> str | Parts:
    result = _plain(await session.call_tool(name, arguments))
    blocks = result.get("content", [])
    parts = Parts(_part(block) for block in blocks if _is_for_the_model(block))
    data = result.get("structuredContent")
    if data is not None and not _is_repeated(data, [b["text"] for b in blocks if "text" in b]):
        parts.append(_text(json.dumps(data, ensure_ascii=False)))
    if result.get("isError"):
        parts.insert(0, _text("Error:"))
    is_text = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_text else parts


def _is_for_the_model(block: dict[str, Any]) -> bool:
    return "assistant" in (block.get("annotations", {}).get("audience") or ["assistant"])


def _is_repeated(data: Any, texts: list[str]) -> bool:
    """Whether the text already holds this data. The SDK wraps a value that is not an object in "result"."""
    values = []
    for text in texts:
        with contextlib.suppress(ValueError, RecursionError):
            values.append(json.loads(text))
    return data in values or data in ({"result": x} for x in (texts, values, *texts, *values))


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _part(block: dict[str, Any]) -> dict[str, Any]:
    block = block.get("resource", block)
    kind, data = (
        block.get("mimeType", "").partition(";")[0].lower(),
        block.get("data") or block.get("blob"),
    )
    if data and kind in _IMAGES:
        return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    if data and kind in _AUDIO:
        return {"type": "input_audio", "input_audio": {"data": data}}
    if "text" in block:
        return _text(block["text"])
    return _text(
        json.dumps(
            block | ({key: "(binary, left out)" for key in ("data", "blob") if key in block}),
            ensure_ascii=False,
        )
    )
