"""The tokens of a reply that spell its content, without its reasoning, its calls and their tags."""

import bisect

import llamabind as lb


class ContentTokens:
    """Follows one reply, chunk by chunk or whole. The engine reports every token that it wrote."""

    def __init__(self) -> None:
        self._entries: list[lb.Logprob] = []
        self._ends: list[int] = []  # of each entry, in `_spelled`
        self._spelled = bytearray()
        self._at = 0  # what is before this is accounted for
        self._given = 0  # as are the entries before this

    def take(self, item: lb.Chunk | lb.Result) -> list[lb.Logprob]:
        for entry in item.logprobs:
            self._spelled += entry.piece
            self._entries.append(entry)
            self._ends.append(len(self._spelled))
        reasoning, text = item.reasoning.encode(), item.text.encode()
        if (start := self._spelled.find(reasoning, self._at)) >= 0:
            self._at = start + len(reasoning)
        if not text:
            return []
        # A short text can also be part of a tag before it, or of a call behind it.
        is_first = item.tool_calls or self._spelled.startswith(text, self._at)
        start = (self._spelled.find if is_first else self._spelled.rfind)(text, self._at)
        end = start + len(text)
        if start < 0:  # a control token or a broken character is among them
            start, end = self._at, len(self._spelled)
        first = max(self._given, bisect.bisect_right(self._ends, start))
        self._at, self._given = end, bisect.bisect_left(self._ends, end) + 1
        return self._entries[first : self._given]
