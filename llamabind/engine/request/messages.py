"""Checking OpenAI's message dictionaries, and copying them into one plain form."""

import json
from collections.abc import Mapping
from typing import Any

from llamabind import checks
from llamabind.engine.request import attachments
from llamabind.errors import InvalidInputError

Message = dict[str, Any]
MAX_MESSAGES = 10_000
_MAX_MARKS = 1_000_000  # in the arguments of one call
ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_KEYS = ("name", "tool_call_id", "reasoning_content")


def check(given: object) -> list[Message]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    messages = checks.items("messages", given, "message dicts")
    checks.integer("The number of messages", len(messages), 1, MAX_MESSAGES)
    checked, size, media = [], 0, 0
    copier = checks.Copier("the messages' tool calls")
    for i, message in enumerate(messages):
        checked.append(_message(f"messages[{i}]", message, copier))
        media += len(checked[-1].get("media", ()))
        checks.integer("The number of images and sounds", media, 0, attachments.MAX_COUNT)
        size += sum(len(checked[-1].get(key, "")) for key in ("content", *_TEXT_KEYS))
        checks.integer("The length of the messages' text", size, 0, checks.MAX_TEXT_BYTES)
    if checked[-1]["role"] == "assistant" and "media" in checked[-1]:
        raise InvalidInputError("A message that is to be continued cannot hold an image or audio.")
    if checked[-1].get("tool_calls"):
        raise InvalidInputError(
            "The last message calls tools. Add a 'tool' message with each result."
        )
    return checked


def _message(where: str, given: object, copier: checks.Copier) -> Message:
    if not isinstance(given, Mapping):
        raise checks.wrong_type(where, given, "a dict with a role and content")
    # Clients fill the keys that they do not use with None or [].
    given = {k: v for k, v in given.items() if not (v is None or (isinstance(v, list) and not v))}
    message: Message = {"role": checks.choice(f"The role of {where}", given.get("role"), ROLES)}
    if "content" not in given and "tool_calls" not in given:
        raise InvalidInputError(f"{where} has no content. Give it a 'content' string.")
    for key in given:
        checks.choice(f"A key of {where}", key, ("role", "content", "tool_calls", *_TEXT_KEYS))
        if key in ("tool_calls", "reasoning_content") and message["role"] != "assistant":
            raise InvalidInputError(f"{where} has {key}, which only an assistant message can.")
        if key in _TEXT_KEYS:
            message[key] = checks.utf8(f"The {key} of {where}", given[key]).decode()
    message["content"], media = _content(f"The content of {where}", given.get("content", ""))
    if media:
        message["media"] = media
    if "tool_calls" in given:
        calls = checks.items(f"The tool_calls of {where}", given["tool_calls"], "dicts")
        message["tool_calls"] = [_call(f"A tool call of {where}", call, copier) for call in calls]
    return message


def _content(where: str, content: object) -> tuple[str, list[attachments.Attachment]]:
    """The text, with a line break between neighbouring parts, and what is attached within it."""
    if isinstance(content, str):
        return checks.utf8(where, content).decode(), []
    texts, size, previous = [], 0, None
    media: list[attachments.Attachment] = []
    for index, part in enumerate(checks.items(where, content, "parts, or a str")):
        name = f"{where}, part {index},"
        if not isinstance(part, Mapping):
            raise checks.wrong_type(name, part, "a dict")
        kind = checks.choice(
            f"{name} has a type that", part.get("type"), ["text", *attachments.TYPES]
        )
        if kind == "text":
            text = checks.utf8(name, part.get("text")).decode()
            texts.append("\n" + text if previous == "text" else text)
            size = checks.integer(
                "The length of the messages' text", size + len(texts[-1]), 0, checks.MAX_TEXT_BYTES
            )
        elif len(media) <= attachments.MAX_COUNT:  # one more is enough to be refused
            media.append(attachments.read(name, part, size))
        previous = kind
    return "".join(texts), media


def _call(where: str, given: object, copier: checks.Copier) -> dict[str, Any]:
    call = copier.copy(where, given)
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidInputError(
            f"{where} must be {{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}."
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Decoded now, or an escape such as \u003c could hide a control token from us.
        arguments = copier.copy(where, _decode(where, arguments))
    if not isinstance(arguments, dict):
        raise InvalidInputError(f"{where} has arguments that are not a JSON object.")
    function = {"name": function["name"], "arguments": arguments}
    call_id = checks.utf8(f"{where}'s id", call.get("id") or "").decode()
    return {"id": call_id, "type": "function", "function": function}


def _decode(where: str, arguments: str) -> object:
    """The JSON's value, or None. `json` holds the GIL throughout, so its work is bounded first."""
    checks.integer(
        f"The number of commas and brackets in {where.lower()}",
        sum(map(arguments.count, ",[{")),
        0,
        _MAX_MARKS,
    )
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None
