"""Sources of draft tokens: n-gram lookup in earlier text, or a draft model."""

import itertools
import time
from array import array
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from weakref import WeakKeyDictionary

from llamabind.backend.runner import KVCacheFull, Runner, SampleRequest, Span, Stopped
from llamabind.engine.cache.prefix_cache import KVCache
from llamabind.engine.scheduler import CPU_STEPS
from llamabind.engine.speculation.planner import LENGTHS
from llamabind.engine.tasks.task import Task
from llamabind.errors import BackendError, NativeError
from llamabind.tokens import common_length

_NGRAM = 4  # shorter matches are mostly chance
_WIDTH = array("i").itemsize


class Drafter:
    """Predicts a task's next tokens."""

    seconds_per_token = 0.0
    longest = LENGTHS[-1]
    priors: Mapping[Hashable, float] = MappingProxyType({})  # see `DraftPlanner`

    def kind(self, task: Task) -> Hashable | None:
        """What sort of draft it could offer now, or None. This is cheap."""
        raise NotImplementedError

    def draft(self, task: Task, length: int) -> list[int]:
        raise NotImplementedError

    def kv_cache(self, target: Runner) -> KVCache:
        """The KV cache that the prefix cache should manage."""
        return target

    def follow(self, spans: Sequence[Span]) -> None:
        """Called after the target model has evaluated these spans."""

    def accept(self, seq: int, count: int) -> None:
        """Called when `count` tokens of the sequence's last draft are kept."""

    def _spent(self, seconds: float) -> None:
        old = self.seconds_per_token
        self.seconds_per_token = old + 0.2 * (seconds - old) if old else seconds


class NgramDrafter(Drafter):
    """Guesses that what followed the last few tokens before will follow them again."""

    priors = MappingProxyType({_NGRAM.bit_length(): 0.6})  # ordinary prose has many short matches

    def __init__(self, only_if_exact: bool = False) -> None:
        """With `only_if_exact`, it skips any task whose logits may depend on the batch."""
        self._only_if_exact = only_if_exact
        # A search of the packed tokens costs far less than attention over them, and needs no index.
        self._packed: WeakKeyDictionary[Task, bytearray | None] = WeakKeyDictionary()

    def _match(self, task: Task) -> int | None:
        """The index after the latest earlier occurrence of the task's last tokens."""
        if task not in self._packed:
            repeats_positions = task.position(len(task.tokens)) != len(task.tokens)  # M-RoPE
            self._packed[task] = None if self._only_if_exact and repeats_positions else bytearray()
        if (packed := self._packed[task]) is None:
            return None
        new = task.tokens[len(packed) // _WIDTH :]
        packed += array("i", [max(token, -1) for token in new] if task.media else new)
        wanted, end = packed[-_NGRAM * _WIDTH :], len(packed) - _WIDTH
        while (start := packed.rfind(wanted, 0, end)) >= 0:
            if start % _WIDTH == 0:
                return start // _WIDTH + _NGRAM
            end = start + len(wanted) - 1  # that match began in the middle of a token
        return None

    def kind(self, task: Task) -> Hashable | None:
        if (end := self._match(task)) is None:
            return None
        length = common_length(task.tokens[max(0, end - 16) : end][::-1], task.tokens[:-17:-1])
        return length.bit_length()

    def draft(self, task: Task, length: int) -> list[int]:
        end = self._match(task) or 0
        following = itertools.cycle(task.tokens[end : end + length])  # a short period repeats
        return list(
            itertools.takewhile(lambda token: token >= 0, itertools.islice(following, length))
        )


class ModelDrafter(Drafter):
    """Runs a smaller model greedily. Its cache catches up only when a draft is wanted."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._held: list[list[int]] = [[] for _ in range(runner.n_seq)]

    def kind(self, task: Task) -> Hashable | None:
        return None if task.blocks or len(task.tokens) + 32 > self._runner.max_length else "model"

    def draft(self, task: Task, length: int) -> list[int]:
        assert task.slot
        seq, tokens = task.slot.seq, list(task.tokens)
        held = self._held[seq]
        kept = self._runner.truncate(seq, common_length(held, tokens[:-1]))
        del held[kept:]
        try:
            while len(tokens) < len(task.tokens) + length:
                tokens += self._step(seq, tokens)
        except (KVCacheFull, Stopped, NativeError, BackendError):
            # A failed draft must not fail the request.
            for other, theirs in enumerate(self._held):
                self._runner.truncate(other, 0)
                theirs.clear()
        return tokens[len(task.tokens) :]

    def _step(self, seq: int, tokens: list[int]) -> list[int]:
        """Evaluate more of the tokens. Once none is left, return the predicted next token."""
        held, began = self._held[seq], time.perf_counter()
        new = tokens[len(held) : len(held) + self._most_at_once()]
        sample_requests = [SampleRequest.likeliest()] if len(held) + len(new) == len(tokens) else []
        [sampled] = self._runner.step(
            [Span(seq, len(held), new, len(sample_requests), sample_requests)]
        )
        held += new
        if len(new) == 1:
            self._spent(time.perf_counter() - began)
        if sampled and sampled[0].error:
            raise sampled[0].error
        return [guess.token for guess in sampled]

    def _most_at_once(self) -> int:
        """The tokens to catch up on in one step."""
        runner = self._runner
        return (
            runner.n_batch
            if runner.weights.placement.gpus
            else min(CPU_STEPS.alone, runner.n_batch)
        )
