"""A message as other providers and proxies write it, in OpenAI's plain keys."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from llamabind import checks
from llamabind.errors import InvalidInputError

Message = dict[str, Any]
_ROLES = {"function": "tool", "ipython": "tool", "model": "assistant", "ai": "assistant"}
_ROLES["human"] = "user"
_REASONING = ["reasoning_content", "reasoning", "thinking", "reasoning_text"]
_REASONING += ["reasoning_details", "thinking_blocks"]
_KEPT = ("role", "content", "name", "tool_call_id")
_READ = {*_KEPT, *_REASONING, "tool_calls", "function_call", "refusal", "audio", "parsed"}
_MAX_LOGGED = 100
_logged: set[str] = set()


def plain(where: str, given: Mapping[str, Any]) -> Message:
    """The tool results that its content held are under "results". Values are not checked here."""
    has_content = "content" in given
    # Clients fill the keys that they do not use with None or [].
    given = {k: v for k, v in given.items() if not (v is None or (isinstance(v, list) and not v))}
    message = {key: given[key] for key in _KEPT if key in given}
    if isinstance(role := given.get("role"), str):
        message["role"] = _ROLES.get(role.lower(), role.lower())
    if type(message.get("tool_call_id")) is int:
        message["tool_call_id"] = str(message["tool_call_id"])
    if not has_content and message.get("role") not in ("assistant", "tool"):
        raise InvalidInputError(f"{where} has no content. Give it a 'content' string.")
    for key in ("audio", "images"):
        if key in given:
            raise InvalidInputError(f"{where} has {key}, which must be parts of its content.")
    _log_once(given.keys() - _READ)

    calls = checks.items(f"The tool_calls of {where}", given.get("tool_calls", ()), "dicts")
    calls = list(map(_call, calls))
    if "function_call" in given:
        calls.append({"function": given["function_call"]})
    # Proxies give the same reasoning under several keys.
    thoughts = [text for key in _REASONING if (text := _text_of(given.get(key)))][:1]
    if isinstance(message.get("content"), list | tuple):
        message["content"] = _sort_parts(message, calls, thoughts)
    if "refusal" in given and not message.get("content"):
        message["content"] = given["refusal"]
    if calls:
        message["tool_calls"] = calls
    if thoughts:
        message["reasoning_content"] = "\n".join(dict.fromkeys(thoughts))
    return message


def _log_once(keys: set[Any]) -> None:
    for key in map(checks.show, keys):
        if key not in _logged and len(_logged) < _MAX_LOGGED:
            _logged.add(key)
            logging.getLogger("llamabind").info("The key %s of messages is not applied.", key)


def _call(given: Any) -> Any:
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


def _text_of(value: object, depth: int = 0) -> str:
    """The readable part of some reasoning. What is encrypted means nothing to another model."""
    if isinstance(value, str):
        return value
    if depth < 4 and isinstance(value, list):
        return "\n".join(filter(None, (_text_of(item, depth + 1) for item in value)))
    if depth < 4 and isinstance(value, Mapping):
        keys = "text", "thinking", "reasoning", "content", "summary"
        return next(filter(None, (_text_of(value.get(key), depth + 1) for key in keys)), "")
    return ""


def _sort_parts(message: Message, calls: list[Any], thoughts: list[str]) -> list[Any]:
    """The parts that are content. The others go to the calls, the thoughts or the message's results."""
    content = []
    # LangChain gives each call twice, as a part and in `tool_calls`.
    listed = {str(call.get("id")) for call in calls if isinstance(call, Mapping)}
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif kind in ("input_text", "output_text", "refusal"):
            content.append({"type": "text", "text": part.get("text", part.get("refusal"))})
        elif kind in ("thinking", "reasoning", "redacted_thinking"):
            thoughts += filter(None, [_text_of(part)])
        elif kind in ("tool_use", "tool_call"):
            if str(part.get("id")) not in listed:
                calls.append(_call(part))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or ""}
            result["tool_call_id"] = part.get("tool_use_id") or ""
            message.setdefault("results", []).append(result)
        else:
            content.append(part)
    return content


def as_text(value: object) -> str:
    """An item of a history that only its own provider could act on, for the model to read."""
    return json.dumps(_readable(value), ensure_ascii=False)


def _readable(value: object, depth: int = 0) -> object:
    checks.integer("The nesting of a history's item", depth, 0, checks.MAX_DEPTH)
    if isinstance(value, list):
        return [_readable(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _readable(item, depth + 1)
        for key, item in value.items()
        if item is not None and not key.startswith("encrypted_") and key != "cache_control"
    }
