"""Translates messages from the formats of other providers and proxies into OpenAI's keys."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from llamabind import checks
from llamabind.errors import InvalidInputError

Message = dict[str, Any]
_ROLES = {"function": "tool", "ipython": "tool", "model": "assistant", "ai": "assistant"}
_ROLES["human"] = "user"
_REASONING = ["reasoning_content", "reasoning", "thinking", "reasoning_text"]
_REASONING += ["reasoning_details", "thinking_blocks", "tool_plan"]
_TEXTS = ("content", "parts", "refusal")
_READ = {"role", *_TEXTS, "name", "tool_name", "tool_call_id", "is_error", *_REASONING}
_READ |= {"tool_calls", "invalid_tool_calls", "function_call", "parsed", "type", "id", "status"}
# Keys under which other programs put something that the model is meant to see.
_UNSEEN = re.compile(
    "(experimental_)?(audio|image|video|file|document|attachment|text|tool)s?(_urls?)?"
    "|tool_?(results|responses|[iI]nvocations)|content_blocks"
)
_MAX_LOGGED = 100
_logged: set[str] = set()


def as_dict(value: Any) -> dict[str, Any] | None:
    """Convert a mapping or an SDK object to a dict without its None values. Return None for other types."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump()
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, Mapping) else None


def plain(where: str, given: Any) -> Message:
    """Translate a message's keys. This does not validate values, and leaves content blocks as they are."""
    if (keys := as_dict(given)) is None:
        raise checks.wrong_type(where, given, "a dict with a role and content")
    has_content = not isinstance(given, Mapping) or not given.keys().isdisjoint(_TEXTS)
    # Clients fill the keys that they do not use with None or [].
    given = {k: v for k, v in keys.items() if not (isinstance(v, list) and not v)}
    message = {key: given[key] for key in ("content", "name", "tool_call_id") if key in given}
    if given.get("tool_name"):  # Ollama's results have no id, so this pairs them with their calls
        message.setdefault("name", given["tool_name"])
    role = given.get("role", given.get("type"))  # LangChain's messages have only a type
    message["role"] = _ROLES.get(role.lower(), role.lower()) if isinstance(role, str) else role
    if not has_content and message["role"] not in ("assistant", "tool"):
        raise InvalidInputError(f"{where} has no content. Give it a 'content' string.")
    message["is_error"] = given.get("is_error") is True or given.get("status") == "error"
    for key in ("parts", "refusal"):  # some clients repeat their text as the content
        message[key] = given.get(key)
        if isinstance(given.get("content"), str) and given["content"] == text_of(message[key]):
            message["content"] = None
    message["tool_calls"] = [
        call
        for key in ("tool_calls", "invalid_tool_calls")
        for call in checks.items(f"The {key} of {where}", given.get(key, ()), "dicts")
    ]
    if "function_call" in given:
        message["tool_calls"].append({"function": given["function_call"]})
    # Proxies give the same reasoning under several keys.
    extra = as_dict(given.get("additional_kwargs")) or {}
    thoughts = (text_of(given.get(key, extra.get(key))) for key in _REASONING)
    message["reasoning_content"] = next(filter(None, thoughts), "")

    unread = [key for key in given if key not in _READ]
    says_nothing = not (has_content or message["tool_calls"] or message["reasoning_content"])
    for key in unread:
        is_empty = isinstance(given[key], str | dict | bool) and not given[key]
        if not is_empty and (says_nothing or _UNSEEN.fullmatch(str(key))):
            raise InvalidInputError(
                f"{where} has {checks.show(key)}, which the model would not see. "
                "Send it as parts of the message's content."
            )
    _log_once(unread)
    return message


def _log_once(keys: list[Any]) -> None:
    for key in map(checks.show, keys):
        if key not in _logged and len(_logged) < _MAX_LOGGED:
            _logged.add(key)
            logging.getLogger("llamabind").info("The message key %s is not applied.", key)


def plain_call(given: Any) -> Any:
    given = as_dict(given) or given
    if not isinstance(given, Mapping) or "function" in given:
        return given
    if isinstance(custom := given.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
    elif "name" in given:
        arguments = next((given[k] for k in ("arguments", "args", "input") if k in given), None)
        function = {"name": given["name"], "arguments": arguments}
    else:
        return given
    return {"id": given.get("id"), "function": function}


def text_of(value: object, depth: int = 0) -> str:
    """Return the readable text of some blocks. Encrypted content means nothing to another model."""
    if isinstance(value, str):
        return value
    if depth < 4 and isinstance(value, list):
        return "\n".join(filter(None, (text_of(item, depth + 1) for item in value)))
    if depth < 4 and isinstance(value, Mapping):
        keys = "text", "thinking", "reasoning", "content", "summary"
        return next(filter(None, (text_of(value.get(key), depth + 1) for key in keys)), "")
    return ""


def typed(part: dict[str, Any]) -> dict[str, Any]:
    """Convert a Gemini part, whose kind is shown by which key it has, to a block with a "type"."""
    if "type" in part:
        return part
    # The REST API writes functionCall, and the Python SDK function_call.
    keys = {str(key).replace("_", "").lower(): value for key, value in part.items()}
    if "text" in part:
        return part | {"type": "thinking" if part.get("thought") else "text"}
    if call := as_dict(keys.get("functioncall")):
        return call | {"type": "tool_use"}
    if (result := as_dict(keys.get("functionresponse"))) and not result.get("parts"):
        own = {"content": result.get("response"), "tool_use_id": result.get("id", "")}
        return result | own | {"type": "tool_result"}
    if blob := as_dict(keys.get("inlinedata")):
        kind = str(blob.get("mimeType", blob.get("mime_type"))).partition("/")[0]
        kind, data = kind if kind in ("image", "audio") else "file", blob.get("data")
        return {"type": kind, "data" if isinstance(data, str) else kind: data}
    if keys.keys() == {"thoughtsignature"}:
        return {"type": "redacted_thinking"}
    return part | {"type": "file" if "filedata" in keys else next(iter(part), None)}


def as_text(value: object) -> str:
    """Format a history item that only its own provider can act on as JSON, so that the model can read it."""
    return json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: object, depth: int = 0) -> object:
    checks.integer("The nesting of an item in the history", depth, 0, checks.MAX_DEPTH)
    if isinstance(value, list):
        return [_readable(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _readable(item, depth + 1)
        for key, item in value.items()
        if item is not None and not key.startswith("encrypted_") and key != "cache_control"
    }
