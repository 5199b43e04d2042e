"""The task that scores given tokens."""

from llamabind.backend.runner import Draw, Drawn
from llamabind.backend.vocab import Vocab
from llamabind.engine.reply import Reply
from llamabind.engine.results import Chunk, Logprob
from llamabind.engine.schedule.cache import Scope
from llamabind.engine.tasks.task import Outcome, Redraw, Task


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
    ) -> None:
        super().__init__(tokens[:-1], first - 1, scope, reply, vocab)
        self._targets, self._n_top = tokens, n_top
        self.logprobs: list[Logprob] = []

    def draws(self, count: int) -> list[Draw]:
        first = self.first_logit + 1  # a token's logits are those of the token before it
        return [Draw.given(token, self._n_top) for token in self._targets[first : first + count]]

    def record(self, drawn: list[Drawn], redraw: Redraw) -> None:
        self.logprobs += map(self.logprob, drawn)
        self.first_logit += len(drawn)
        if self.first_logit == len(self.tokens):
            self.outcome = self._conclude()

    def _conclude(self) -> Outcome:
        self.reply.add(Chunk(logprobs=tuple(self.logprobs)))
        return Outcome({"finish_reason": "stop"})
