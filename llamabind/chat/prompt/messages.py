"""Validates chat messages and copies them into one normalized form, based on OpenAI's."""

import json
from typing import Any

from llamabind import checks
from llamabind.chat.prompt import attachments, call_pairing, provider_formats
from llamabind.chat.prompt.content_blocks import MessageContent
from llamabind.errors import InvalidInputError

Message = dict[str, Any]
MAX_MESSAGES = 10_000
_MAX_SEPARATORS = 1_000_000  # commas and opening brackets in one call's arguments
# If arguments of more than this many characters cannot be copied, the cause is a size limit.
_SHORT = 100_000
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
        checks.integer("The number of images and audio clips", media, 0, attachments.MAX_COUNT)
        size += sum(len(each.get(key, "")) for each in added for key in ("content", *_TEXT_KEYS))
        checks.integer("The length of the messages' text", size, 0, checks.MAX_TEXT_BYTES)
    while len(checked) > 1 and _is_empty_answer(checked[-1]):  # a client's placeholder
        checked.pop()
    if checked[-1]["role"] == "assistant" and "media" in checked[-1]:
        raise InvalidInputError(
            "The last message is an assistant message, which the model would continue, so it cannot "
            "contain an image or audio. Move that to a user message."
        )
    if checked[-1].get("tool_calls"):
        raise InvalidInputError(
            "The last message calls tools. Add a 'tool' message with each result."
        )
    return call_pairing.in_order(checked)


def _is_empty_answer(message: Message) -> bool:
    said = (message.get(key) for key in ("content", "reasoning_content", "tool_calls", "media"))
    return message["role"] == "assistant" and not any(said)


def _messages(
    where: str, raw: object, copier: checks.Copier, is_result: bool = False
) -> list[Message]:
    """Normalize one message. Tool results among its content blocks (Anthropic's form) become messages before it."""
    given = provider_formats.plain(where, raw)
    role = checks.choice(f"The role of {where}", given["role"], ROLES)
    content, name = MessageContent(role, copier), f"The content of {where}"
    if given["is_error"] and role == "tool":
        content.add_text(name, "Error:")
    content.add(name, given.get("content"))
    content.add(f"The parts of {where}", given["parts"], depth=1)
    content.add(name, given["refusal"] or None)

    message: Message = {"role": role, "content": "".join(content.texts)}
    for key in ("name", "tool_call_id"):
        if key in given:
            message[key] = _label(f"The {key} of {where}", given[key])
    calls = [_call(f"A tool call of {where}", call, copier) for call in given["tool_calls"]]
    # LangChain repeats each call, as a block and in `tool_calls`. Proxies repeat the reasoning in the same way.
    listed = {call["id"] or str(call) for call in calls}
    in_blocks = (_call(f"A tool call of {where}", call, copier) for call in content.calls)
    calls += [call for call in in_blocks if (call["id"] or str(call)) not in listed]
    thoughts = dict.fromkeys([given["reasoning_content"], "\n".join(content.thoughts)])
    thought = "\n".join(filter(None, thoughts))
    optional = {
        "tool_calls": calls,
        "reasoning_content": checks.utf8(f"The reasoning of {where}", thought).decode(),
        "media": content.media,
        "languages": content.languages,
    }
    message |= {key: value for key, value in optional.items() if value}
    if role != "assistant" and (calls or thought):
        what = "tool_calls" if calls else "reasoning"
        raise InvalidInputError(f"{where} has {what}, which only an assistant message can have.")
    if content.results and is_result:
        raise InvalidInputError(f"{where} has a tool_result within a tool_result.")
    results = [
        _messages(where, result | {"role": "tool"}, copier, True)[0] for result in content.results
    ]
    says_more = message["content"] or calls or thought or content.media
    return [*results, message] if says_more or not results else results


def _label(where: str, given: object) -> str:
    return checks.utf8(where, str(given) if type(given) is int else given).decode()


def _call(where: str, given: object, copier: checks.Copier) -> dict[str, Any]:
    call = copier.copy(where, provider_formats.plain_call(given))
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name") or "", str):
        raise InvalidInputError(
            f"{where} must be {{'id': ..., 'function': {{'name': ..., 'arguments': ...}}}}."
        )
    arguments = given_arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Decode now, or an escape such as \u003c could hide a control token from our escaping.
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
    call_id = _label(f"{where}'s id", call.get("id") or "")
    return {"id": call_id, "type": "function", "function": function}


def _decode(where: str, arguments: str) -> object:
    """Parse the JSON, or return None. `json` holds the GIL while it parses, so check the size first."""
    checks.integer(
        f"The number of commas and brackets in {where.lower()}",
        sum(map(arguments.count, ",[{")),
        0,
        _MAX_SEPARATORS,
    )
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None
