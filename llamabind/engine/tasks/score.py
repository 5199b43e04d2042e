"""The task that scores given tokens, and a cache of recent scores."""

from collections import deque
from typing import NamedTuple

from llamabind.backend.runner import Sampled, SampleRequest
from llamabind.backend.vocab import Vocab
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.replies.reply import Reply
from llamabind.engine.replies.results import Chunk, Logprob
from llamabind.engine.tasks.task import Outcome, Resample, Task
from llamabind.tokens import common_length

MAX_KNOWN_TEXTS = 64
MAX_KNOWN_VALUES = 100_000


class _Scored(NamedTuple):
    """A text whose tokens from index `first` on have `logprobs`."""

    tokens: list[int]
    first: int
    logprobs: list[Logprob]
    kind: tuple[Scope, int]  # with the number of alternatives


class KnownScores:
    """The latest texts' scores. Without them a cached prefix would have to be evaluated again."""

    def __init__(self) -> None:
        self._texts: deque[_Scored] = deque(maxlen=MAX_KNOWN_TEXTS)

    def find(self, tokens: list[int], first: int, kind: tuple[Scope, int]) -> list[Logprob]:
        """The cached log-probabilities of `tokens` from index `first` on, as far as they are known."""
        found = (
            text.logprobs[first - text.first : common_length(text.tokens, tokens) - text.first]
            for text in self._texts
            if text.kind == kind and text.first <= first < common_length(text.tokens, tokens)
        )
        return max(found, key=len, default=[])

    def add(self, text: _Scored) -> None:
        self._texts.append(text)
        while sum(len(t.logprobs) * (1 + t.kind[1]) for t in self._texts) > MAX_KNOWN_VALUES:
            self._texts.popleft()


class ScoreTask(Task):
    """Finds the log-probability of each token from index `first` on, a batch at a time."""

    def __init__(
        self,
        tokens: list[int],
        first: int,
        scope: Scope,
        reply: Reply,
        vocab: Vocab,
        n_top: int = 0,
        known: KnownScores | None = None,
    ) -> None:
        super().__init__(tokens[:-1], first - 1, scope, reply, vocab)
        self._targets, self._first, self._n_top = tokens, first, n_top
        self._known = None if scope.private else known
        self.logprobs: list[Logprob] = []

    def begin(self) -> None:
        if self._known and not self.logprobs:
            # The last is left to compute, so that the task takes a step like any other.
            self.logprobs = self._known.find(self.tokens, self._first, (self.scope, self._n_top))
            self.first_logit += len(self.logprobs)

    def sample_requests(self, count: int) -> list[SampleRequest]:
        first = self.first_logit + 1  # a token's logits are those of the token before it
        return [
            SampleRequest.given(token, self._n_top)
            for token in self._targets[first : first + count]
        ]

    def record(self, sampled: list[Sampled], resample: Resample) -> None:
        self.logprobs += map(self.logprob, sampled)
        self.first_logit += len(sampled)
        if self.first_logit == len(self.tokens):
            self.outcome = self._conclude()

    def _conclude(self) -> Outcome:
        if self._known:
            kind = self.scope, self._n_top
            self._known.add(_Scored(self._targets, self._first, self.logprobs, kind))
        self.reply.add(Chunk(tokens=tuple(self._targets), logprobs=tuple(self.logprobs)))
        return Outcome({"finish_reason": "stop"})
