"""`choices=`: score every label whole, then pick one by those probabilities."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llamabind.backend.chain import Chain
from llamabind.backend.runner import Sampled, SampleRequest
from llamabind.backend.vocab import Vocab
from llamabind.engine.replies.results import Logprob
from llamabind.engine.tasks.score import ScoreTask
from llamabind.engine.tasks.task import Outcome, Task
from llamabind.errors import ContextOverflowError, InvalidInputError

AT_ONCE = 8  # labels of one request in the scheduler


class Choice(NamedTuple):
    """The chosen label, with its tokens' log-probabilities and every label's probability."""

    label: str
    logprobs: list[Logprob]
    probabilities: dict[str, float]


def probabilities(labels: list[list[int]], logprobs: list[float]) -> list[float]:
    """For each label, the chance that the answer begins with it and with no longer label."""
    weights = np.exp(np.array(logprobs) - max(logprobs))
    longest_first = sorted(range(len(labels)), key=lambda i: -len(labels[i]))
    for rank, i in enumerate(longest_first):
        longer = [j for j in longest_first[:rank] if labels[j][: len(labels[i])] == labels[i]]
        weights[i] = max(0.0, weights[i] - weights[longer].sum())
    return list((weights / weights.sum()).tolist())


class _Label(ScoreTask):
    """Scores a label's tokens after its first, in a slot that it does not keep."""

    def __init__(
        self,
        after: Task,
        label: list[int],
        vocab: Vocab,
        n_top: int,
        scored: Callable[[list[Logprob]], Outcome],
    ) -> None:
        first = len(after.tokens) + 1
        super().__init__(after.tokens + label, first, after.scope, after.reply, vocab, n_top)
        self.attach(after.media)
        self.scratch = self.counted = True
        self.ticket, self._scored = after.ticket, scored

    def _conclude(self) -> Outcome:
        return self._scored(self.logprobs)


class Chooser:
    """Picks one of a request's labels. `chain` picks among them as it would among tokens."""

    def __init__(
        self, vocab: Vocab, labels: list[str], chain: Chain, n_top: int, max_length: int
    ) -> None:
        self._vocab, self._labels, self._chain = vocab, labels, chain
        self._n_top, self._max_length = n_top, max_length
        self._tokens = [vocab.tokenize(label, False, False) for label in labels]
        if not all(self._tokens) or len(set(map(tuple, self._tokens))) < len(labels):
            raise InvalidInputError(
                "Some of the choices have the same tokens, or none, in this model. Reword them."
            )

    def check_room(self, prompt_length: int) -> None:
        if (needed := prompt_length + max(map(len, self._tokens))) > self._max_length:
            raise ContextOverflowError(
                f"With the longest choice there are {needed} tokens, and a request can hold "
                f"{self._max_length}. Shorten the prompt, or raise n_ctx within the trained length."
            )

    def weigh(
        self,
        after: Task,
        resample: Callable[[SampleRequest], Sampled],
        take: Callable[[Choice], Outcome],
    ) -> Outcome:
        """Score the labels as continuations of a task, and pass the choice to `take`.

        `resample` reads the logits of a label's first token. Each longer label needs a task.
        """
        self.check_room(len(after.tokens))
        firsts = {
            token: after.logprob(resample(SampleRequest.given(token, self._n_top)))
            for token in {tokens[0] for tokens in self._tokens}
        }
        scores = {i: [firsts[tokens[0]]] for i, tokens in enumerate(self._tokens)}
        unstarted = deque(i for i, tokens in enumerate(self._tokens) if len(tokens) > 1)
        unfinished = set(unstarted)

        def proceed(at_once: int) -> Outcome:
            if not unfinished:
                return take(self._pick(scores))
            count = min(at_once, len(unstarted))
            return Outcome(followers=[start(unstarted.popleft()) for _ in range(count)])

        def start(index: int) -> Task:
            def scored(logprobs: list[Logprob]) -> Outcome:
                scores[index] += logprobs
                unfinished.remove(index)
                return proceed(1)

            return _Label(after, self._tokens[index], self._vocab, self._n_top, scored)

        return proceed(AT_ONCE)

    def _pick(self, scores: dict[int, list[Logprob]]) -> Choice:
        totals = [sum(logprob.logprob for logprob in scores[i]) for i in range(len(scores))]
        shares = probabilities(self._tokens, totals)
        with np.errstate(divide="ignore"):
            index = self._chain.sample(np.log(shares).astype(np.float32))
        return Choice(
            self._labels[index], scores[index], dict(zip(self._labels, shares, strict=True))
        )
