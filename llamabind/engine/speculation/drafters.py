"""Where guesses come from: earlier text, or a smaller model."""

import itertools
import time
from collections.abc import Hashable
from typing import Protocol
from weakref import WeakKeyDictionary

from llamabind.capi import ffi
from llamabind.core.runner import PoolFull, Runner, Span, Stopped
from llamabind.engine.scheduler import CHUNK, Job
from llamabind.errors import NativeError
from llamabind.prefix import common_length

_GRAM = 4  # shorter matches are mostly chance


class Drafter(Protocol):
    seconds_per_token: float

    def kind(self, job: Job) -> Hashable | None:
        """What sort of draft it could offer now, or None. This is cheap."""

    def draft(self, job: Job, length: int) -> list[int]: ...


class NgramDrafter:
    """Guesses that what followed the last few tokens before will follow them again."""

    seconds_per_token = 0.0

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[Job, tuple[dict[tuple[int, ...], int], int]] = (
            WeakKeyDictionary()
        )

    def _match(self, job: Job) -> int | None:
        """The index after the latest earlier occurrence of the job's last tokens."""
        tokens, (ends, indexed) = job.tokens, self._seen.get(job) or ({}, _GRAM)
        for end in range(indexed, len(tokens)):
            ends[tuple(tokens[end - _GRAM : end])] = end
        self._seen[job] = ends, max(indexed, len(tokens))
        return ends.get(tuple(tokens[-_GRAM:]))

    def kind(self, job: Job) -> Hashable | None:
        if (end := self._match(job)) is None:
            return None
        length = common_length(job.tokens[max(0, end - 16) : end][::-1], job.tokens[:-17:-1])
        return length.bit_length()

    def draft(self, job: Job, length: int) -> list[int]:
        end = self._match(job) or 0
        following = itertools.cycle(job.tokens[end : end + length])  # a short period repeats
        return list(
            itertools.takewhile(lambda token: token >= 0, itertools.islice(following, length))
        )


class ModelDrafter:
    """Runs a smaller model greedily. Its cache catches up only when a draft is wanted."""

    def __init__(self, runner: Runner) -> None:
        self.seconds_per_token = 0.0
        self._runner = runner
        self._held: list[list[int]] = [[] for _ in range(runner.n_seq)]

    def kind(self, job: Job) -> Hashable | None:
        return None if job.blocks or len(job.tokens) + 32 > self._runner.max_length else "model"

    def draft(self, job: Job, length: int) -> list[int]:
        assert job.slot
        seq, tokens = job.slot.seq, list(job.tokens)
        held = self._held[seq]
        del held[self._runner.truncate(seq, common_length(held, tokens[:-1])) :]
        try:
            while len(tokens) < len(job.tokens) + length:
                began, new = (
                    time.perf_counter(),
                    tokens[len(held) : len(held) + min(CHUNK, self._runner.n_batch)],
                )
                last = len(held) + len(new) == len(tokens)
                draws = ffi.new("lb_draw[]", [{"token": -1, "n_top": -1}] * last)
                self._runner.step([Span(seq, len(held), new, int(last))], draws)
                held += new
                if len(new) == 1:
                    spent = time.perf_counter() - began
                    self.seconds_per_token += (
                        0.2 * (spent - self.seconds_per_token) if self.seconds_per_token else spent
                    )
                if last and draws[0].token < 0:
                    break
                tokens += [draws[0].token] if last else []
        except (PoolFull, Stopped, NativeError):  # a draft is never worth failing for
            for other, theirs in enumerate(self._held):
                del theirs[self._runner.truncate(other, 0) :]
        return tokens[len(job.tokens) :]
