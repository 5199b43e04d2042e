"""Excerpts of a request, used to reject a huge prompt without rendering all of it.

If an excerpt is over the token limit, so is the request. Only the template knows which text it includes, so an
excerpt is rendered and counted like any other prompt.
"""

import itertools
from typing import Any

from llamabind.chat.prompt.messages import Message
from llamabind.chat.prompt.truncation import without

# Each message or item counts as this many characters, because some templates are slow for each item.
_PER_ITEM = 512


def of_chat(messages: list[Message], size: int) -> list[Message]:
    """Return the system message, the user's request, and about `size` characters from the end of the chat."""
    total, first = 0, int(messages[0]["role"] == "system")
    for start in reversed(range(first + 1, len(messages))):
        total += _PER_ITEM + len(messages[start]["content"])
        # Some templates reject a result without its call, so only cut inside a run of results if it is long.
        in_run = total > 2 * size and messages[start - 1]["role"] == "tool"
        if total > size and (in_run or messages[start]["role"] != "tool"):
            messages = without(messages, first, start)
            break
    return [_of_message(message, size) for message in messages]


def _of_message(message: Message, size: int) -> Message:
    # Templates drop reasoning that they find between tags in an answer, so do not cut off the closing tag.
    text = message["content"]
    has_tags = message["role"] == "assistant" and ("<" in text or "[" in text)
    return dict(of_value(message, size)) | ({"content": text} if has_tags else {})


def of_value(value: Any, size: int) -> Any:
    """Return a copy that keeps only the start of each long string, list and object."""
    if isinstance(value, dict):
        items = itertools.islice(value.items(), size // _PER_ITEM)
        return {key: of_value(item, size) for key, item in items}
    if isinstance(value, list):
        return [of_value(item, size) for item in value[: size // _PER_ITEM]]
    return value[:size] if isinstance(value, str) and len(value) > 2 * size else value
