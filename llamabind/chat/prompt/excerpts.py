"""Excerpts of a request. If one is over the limit, so is the request, which need not be rendered.

Only the template knows what it shows, so an excerpt is rendered and counted like any prompt.
"""

import itertools
from typing import Any

from llamabind.chat.prompt.messages import Message

_PER_ITEM = 512  # the characters that a message or an item counts as, since some templates are slow


def of_chat(messages: list[Message], size: int) -> list[Message]:
    """The first two messages and the last ones, of about `size` characters.

    The part that is left out starts and ends at the same role, so the turns still alternate.
    """
    total = 0
    for start in reversed(range(3, len(messages))):
        total += _PER_ITEM + len(messages[start]["content"])
        if total > size and messages[start]["role"] != "tool":
            twin = next(i for i in range(2, start + 1) if _alike(messages[i], messages[start]))
            messages = messages[:twin] + messages[start:]
            break
    return [_of_message(message, size) for message in messages]


def _alike(first: Message, second: Message) -> bool:
    return first["role"] == second["role"] and ("tool_calls" in first) == ("tool_calls" in second)


def _of_message(message: Message, size: int) -> Message:
    # Templates leave out reasoning that they find between tags in an answer, so its tags must stay.
    text = message["content"]
    has_tags = message["role"] == "assistant" and ("<" in text or "[" in text)
    return dict(of_value(message, size)) | ({"content": text} if has_tags else {})


def of_value(value: Any, size: int) -> Any:
    """A copy with only the start of each long text, list and object."""
    if isinstance(value, dict):
        items = itertools.islice(value.items(), size // _PER_ITEM)
        return {key: of_value(item, size) for key, item in items}
    if isinstance(value, list):
        return [of_value(item, size) for item in value[: size // _PER_ITEM]]
    return value[:size] if isinstance(value, str) and len(value) > 2 * size else value
