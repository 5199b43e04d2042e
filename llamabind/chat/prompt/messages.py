"""Checking OpenAI's message dictionaries, and copying them into one plain form."""

import json
from collections.abc import Mapping
from typing import Any

from llamabind import checks
from llamabind.chat.prompt import attachments, call_pairing, provider_formats
from llamabind.errors import InvalidInputError

Message = dict[str, Any]
MAX_MESSAGES = 10_000
_MAX_MARKS = 1_000_000  # in the arguments of one call
_SHORT = 100_000  # characters; longer arguments that cannot be copied have met a limit
ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_KEYS = ("name", "tool_call_id", "reasoning_content")


def check(given: object) -> list[Message]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    messages = checks.items("messages", given, "message dicts")
    checks.integer("The number of messages", len(messages), 1, MAX_MESSAGES)
    checked, size, media = list[Message](), 0, 0
    copier = checks.Copier("the messages' tool calls and results")
    for i, message in enumerate(messages):
        added = _messages(f"messages[{i}]", message, copier)
        checked += added
        checks.integer("The number of messages", len(checked), 1, MAX_MESSAGES)
        media += sum(len(each.get("media", ())) for each in added)
        checks.integer("The number of images and sounds", media, 0, attachments.MAX_COUNT)
        size += sum(len(each.get(key, "")) for each in added for key in ("content", *_TEXT_KEYS))
        checks.integer("The length of the messages' text", size, 0, checks.MAX_TEXT_BYTES)
    while len(checked) > 1 and _is_empty_answer(checked[-1]):  # a client's placeholder
        checked.pop()
    if checked[-1]["role"] == "assistant" and "media" in checked[-1]:
        raise InvalidInputError("A message that is to be continued cannot hold an image or audio.")
    if checked[-1].get("tool_calls"):
        raise InvalidInputError(
            "The last message calls tools. Add a 'tool' message with each result."
        )
    return call_pairing.in_order(checked)


def _is_empty_answer(message: Message) -> bool:
    said = (message.get(key) for key in ("content", "reasoning_content", "tool_calls", "media"))
    return message["role"] == "assistant" and not any(said)


def _messages(where: str, given: Any, copier: checks.Copier) -> list[Message]:
    """Usually one. Results that are blocks of its content, as Anthropic's are, go before it."""
    if hasattr(given, "model_dump") and not isinstance(given, type):  # an SDK's own object
        given = given.model_dump()
    if not isinstance(given, Mapping):
        raise checks.wrong_type(where, given, "a dict with a role and content")
    given = provider_formats.plain(where, given)
    results = [_message(where, result, copier) for result in given.pop("results", ())]
    if results and not given.get("content"):
        return results
    return [*results, _message(where, given, copier)]


def _message(where: str, given: Message, copier: checks.Copier) -> Message:
    message: Message = {"role": checks.choice(f"The role of {where}", given.get("role"), ROLES)}
    if "tool_calls" in given and message["role"] != "assistant":
        raise InvalidInputError(f"{where} has tool_calls, which only an assistant message can.")
    for key in _TEXT_KEYS:
        if key in given:
            message[key] = checks.utf8(f"The {key} of {where}", given[key]).decode()
    if "reasoning_content" in message and message["role"] != "assistant":
        raise InvalidInputError(f"{where} has reasoning, which only an assistant message can.")
    name, content = f"The content of {where}", given.get("content", "")
    if message["role"] == "tool" and _is_data(content):
        content = json.dumps(copier.copy(name, content), ensure_ascii=False)
    message["content"], media = _content(name, content)
    if media:
        message["media"] = media
    if "tool_calls" in given:
        calls = given["tool_calls"]
        message["tool_calls"] = [_call(f"A tool call of {where}", call, copier) for call in calls]
    return message


def _is_data(content: object) -> bool:
    """Whether it is what a function returned, and neither text nor a list of parts."""
    if isinstance(content, list) and content:
        return not any(isinstance(part, Mapping) and "type" in part for part in content)
    return isinstance(content, dict | int | float)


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
    if not isinstance(function, dict) or not isinstance(function.get("name") or "", str):
        raise InvalidInputError(
            f"{where} must be {{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}."
        )
    arguments = given_arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Decoded now, or an escape such as \u003c could hide a control token from us.
        arguments = _decode(where, arguments)
        if isinstance(arguments, str):  # some proxies encode twice
            arguments = _decode(where, arguments)
        try:
            arguments = copier.copy(where, arguments)
        except InvalidInputError:
            if len(given_arguments) > _SHORT:
                raise
            arguments = None  # such as NaN, or half of a surrogate pair
    if not isinstance(arguments, dict):  # most often a call that was cut short
        arguments = {"unparsed_arguments": given_arguments}
    function = {"name": function.get("name") or "unnamed", "arguments": arguments}
    call_id = call.get("id") or ""
    call_id = checks.utf8(f"{where}'s id", str(call_id) if type(call_id) is int else call_id)
    return {"id": call_id.decode(), "type": "function", "function": function}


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
