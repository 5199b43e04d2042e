"""Selects the logprobs of a reply's content, leaving out its reasoning, its tool calls and their tags."""

import bisect

import llamabind as lb


class ContentTokens:
    """Follows one reply, chunk by chunk or whole. The engine reports every token that it wrote."""

    def __init__(self) -> None:
        self._entries: list[lb.Logprob] = []
        self._ends: list[int] = []  # of each entry, in `_bytes`
        self._bytes = bytearray()
        self._position = 0  # the bytes before this have been matched
        self._returned = 0  # the entries before this have been returned or skipped

    def take(self, item: lb.Chunk | lb.Result) -> list[lb.Logprob]:
        for entry in item.logprobs:
            self._bytes += entry.piece
            self._entries.append(entry)
            self._ends.append(len(self._bytes))
        reasoning, text = item.reasoning.encode(), item.text.encode()
        if (start := self._bytes.find(reasoning, self._position)) >= 0:
            self._position = start + len(reasoning)
        if not text:
            return []
        # A short text can also be part of a tag before it, or of a tool call after it.
        is_first = item.tool_calls or self._bytes.startswith(text, self._position)
        start = (self._bytes.find if is_first else self._bytes.rfind)(text, self._position)
        end = start + len(text)
        if start < 0:  # the tokens include a control token or an incomplete character
            start, end = self._position, len(self._bytes)
        first = max(self._returned, bisect.bisect_right(self._ends, start))
        self._position, self._returned = end, bisect.bisect_left(self._ends, end) + 1
        return self._entries[first : self._returned]
