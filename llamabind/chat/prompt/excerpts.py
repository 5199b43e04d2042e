"""Excerpts of a request. If one is over the limit, so is the request, which need not be rendered.

Only the template knows what it shows, so an excerpt is rendered and counted like any prompt.
"""

import itertools
from typing import Any

from llamabind.chat.prompt.messages import Message
from llamabind.chat.prompt.truncation import without

_PER_ITEM = 512  # the characters that a message or an item counts as, since some templates are slow


def of_chat(messages: list[Message], size: int) -> list[Message]:
    """About `size` characters from the chat's end, behind its system message and the user's request."""
    total, first = 0, int(messages[0]["role"] == "system")
    for start in reversed(range(first + 1, len(messages))):
        total += _PER_ITEM + len(messages[start]["content"])
        # Some templates refuse a result without its call, so only a long run of results is cut.
        in_run = total > 2 * size and messages[start - 1]["role"] == "tool"
        if total > size and (in_run or messages[start]["role"] != "tool"):
            messages = without(messages, first, start)
            break
    return [_of_message(message, size) for message in messages]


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
