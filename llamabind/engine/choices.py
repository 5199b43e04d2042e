"""`choices=`: score every label whole, then draw one from those probabilities."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from llamabind.core.chain import Chain
from llamabind.core.vocab import Vocab
from llamabind.engine.results import Logprob
from llamabind.engine.tasks import Scoring, Task
from llamabind.errors import ContextOverflowError, InvalidInputError


class Choice(NamedTuple):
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


class Chooser:
    def __init__(
        self, vocab: Vocab, labels: list[str], chain: Chain, n_top: int, max_length: int
    ) -> None:
        self._vocab, self._labels, self._chain = vocab, labels, chain
        self._n_top, self._max_length = n_top, max_length
        self._tokens = [vocab.tokenize(label, False, False) for label in labels]
        if not all(self._tokens) or len(set(map(tuple, self._tokens))) < len(labels):
            raise InvalidInputError("Some of the choices are the same to this model. Reword them.")

    def weigh(self, after: Task, take: Callable[[Choice], dict[str, Any] | None]) -> Iterator[Task]:
        """A task for each label. The last to end passes the choice to `take`."""
        first = len(after.tokens)
        if (needed := first + max(map(len, self._tokens))) > self._max_length:
            raise ContextOverflowError(
                f"With the longest choice there are {needed} tokens, and n_ctx is {self._max_length}. Raise n_ctx."
            )
        scores: dict[int, list[Logprob]] = {}

        def done(task: Scoring) -> None:
            scores[self._tokens.index([logprob.token for logprob in task.logprobs])] = task.logprobs
            if len(scores) == len(self._labels):
                choice = self._draw(scores)
                task.ending, task.generated = take(choice), len(choice.logprobs)

        for tokens in self._tokens:
            task = Scoring(
                after.tokens + tokens, first, after.scope, after.reply, self._vocab, self._n_top
            )
            task.on_done = done
            task.attach(after.media)
            yield task

    def _draw(self, scores: dict[int, list[Logprob]]) -> Choice:
        totals = [sum(logprob.logprob for logprob in scores[i]) for i in range(len(scores))]
        shares = probabilities(self._tokens, totals)
        with np.errstate(divide="ignore"):
            index = self._chain.draw(np.log(shares).astype(np.float32))
        return Choice(
            self._labels[index], scores[index], dict(zip(self._labels, shares, strict=True))
        )
