"""Which tokens a request may produce next: free in its reasoning, bound in its answer."""

import enum
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llamabind.backend.chain import Chain
from llamabind.backend.vocab import Vocab
from llamabind.errors import InvalidInputError
from llamabind.text import StopFilter, utf8_decoder

if TYPE_CHECKING:
    from llamabind.engine.prepare.constraints import Matcher

_MAX_GAP = 2  # tokens of white space between the reasoning and a bound answer


class Phase(enum.Enum):
    OPENING = enum.auto()  # reasoning may yet begin
    REASONING = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class Steering:
    def __init__(self, vocab: Vocab) -> None:
        self.phase = Phase.ANSWER
        self.forced: deque[int] = deque()
        self.matcher: Matcher | None = None
        self.bound = False  # whether the answer's first token is already constrained
        self.grammar_throughout = False  # whether the sampler's grammar covers the reasoning too
        self.grammar_of_calls = False  # whether it is one of tool calls, which a tag can begin
        self.opening: list[int] = []  # the end of the prompt, which a grammar may start within
        self._vocab = vocab
        self._budget: int | None = None
        self._start, self._ends = "", StopFilter(())
        self._start_tokens: list[int] = []
        self._end_tokens: list[int] = []
        self._decoder = utf8_decoder()
        self._seen = ""
        self._gap = 0

    def reason(
        self,
        start: str,
        ends: Sequence[str],
        *,
        is_open: bool,
        insist: bool,
        budget: int | None,
        gap: bool,
    ) -> None:
        """Allow reasoning between these tags before the answer or, with `insist`, begin it."""
        self.phase = Phase.REASONING if is_open else Phase.OPENING
        self._start, self._ends, self._budget = start, StopFilter(ends), budget
        self._start_tokens, self._end_tokens = self.tag(start), self.tag(ends[0])
        self._gap = _MAX_GAP if gap and self.bound else 0
        if insist and not is_open:
            self.forced += self._start_tokens

    def tag(self, text: str) -> list[int]:
        tokens = self._vocab.tokenize(text, False, True)
        # SentencePiece puts a space in front.
        return tokens[1:] if tokens[1:] and self._vocab.piece(tokens[0], True).isspace() else tokens

    def begin(self, chain: Chain) -> None:
        self._chain = chain
        if self.grammar_throughout:
            chain.accept(self.opening, others=False)
        elif self.phase is Phase.ANSWER:
            self._enter_answer(self.opening)
        self._refill()

    @property
    def grammar(self) -> bool:
        """Whether the sampler's grammar applies to the next token."""
        return (
            self.grammar_throughout
            or self.phase is Phase.ANSWER
            or not (self.bound or self.phase is Phase.REASONING)
        )

    @property
    def undecided(self) -> bool:
        """Whether the model's likeliest token must be shown to `decide` before sampling."""
        return self.bound and not self.forced and self.phase in (Phase.OPENING, Phase.GAP)

    @property
    def complete(self) -> bool:
        return self.matcher is not None and self.matcher.complete

    def mask(self) -> Any:
        return self.matcher.mask() if self.matcher and self.phase is Phase.ANSWER else None

    def decide(self, likeliest: int) -> None:
        if self.phase is Phase.OPENING and [likeliest] == self._start_tokens[:1]:
            self.forced += self._start_tokens
        elif self.phase is Phase.GAP and self._vocab.piece(likeliest).isspace():
            self.forced.append(likeliest)
        else:
            self._enter_answer(self.opening if self.phase is Phase.OPENING else [])
            self._refill()

    def end_reasoning(self) -> None:
        self.forced += self._end_tokens

    def advance(self, token: int) -> None:
        """Note a token that is not an end of generation."""
        if self.phase is Phase.ANSWER:
            if self.matcher:
                self.matcher.accept(token)
        elif self.phase is Phase.GAP:
            self._gap -= 1
            if not self._gap:
                self.phase = Phase.ANSWER
        else:
            self._read(self._decoder.decode(self._vocab.piece(token, True)))
        self._refill()

    def _read(self, text: str) -> None:
        if self.phase is Phase.OPENING:
            self._seen = (self._seen + text).lstrip()
            if self._seen.startswith(self._start):
                self.phase = Phase.REASONING
            elif not self._start.startswith(self._seen) and not self.forced:
                self.phase = Phase.ANSWER
            return
        self._ends.feed(text)
        if self._budget is not None:
            self._budget -= 1
        if (tag := self._ends.found) is not None:
            self.forced.clear()
            if self._gap:
                self.phase = Phase.GAP
            else:
                self._enter_answer(self.tag(tag))  # the tag can be the start of a tool call

    def _enter_answer(self, before: list[int]) -> None:
        """Start the grammar with the longest end of `before` that it takes."""
        self.phase = Phase.ANSWER
        if self.grammar_throughout or not self.grammar_of_calls:
            return
        for start in range(max(0, len(before) - 16), len(before)):
            try:
                self._chain.accept(before[start:], others=False)
                return
            except InvalidInputError:
                self._chain.reset()

    def _refill(self) -> None:
        if self.forced:
            return
        if self.phase is Phase.ANSWER and self.matcher:
            self.forced += self.matcher.forced()
        elif self.phase is Phase.REASONING and self._budget is not None:
            grace = 3 if self._decoder.getstate()[0] else 0  # to finish a split character
            if self._budget + grace <= 0:
                self.end_reasoning()
