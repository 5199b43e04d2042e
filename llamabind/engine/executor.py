"""Runs one planned step on the model: a batch of tokens, an image or audio block, or a queued GPU prefill."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from llamabind.backend.runner import KVCacheFull, Runner, Sampled, SampleRequest, Span, Stopped
from llamabind.engine.cache.prefix_cache import PrefixCache
from llamabind.engine.cache.tier_manager import TierManager
from llamabind.engine.scheduler import StepSizes, TokenRange
from llamabind.engine.speculation.speculator import Draft, Speculator
from llamabind.engine.tasks.task import Task

Plan = dict[Task, TokenRange]


@dataclass
class Executor:
    """Used only on the worker's thread. The worker recovers from whatever `run` raises."""

    runner: Runner
    cache: PrefixCache
    tiers: TierManager
    speculator: Speculator | None
    steps: StepSizes
    has_one_task: Callable[
        [], bool
    ]  # whether a single task is active, and nothing else has arrived

    def run(
        self,
        plan: Plan,
        sample_requests: dict[Task, list[SampleRequest]],
        drafts: dict[Task, Draft],
    ) -> list[list[Sampled]]:
        """Returns what each task sampled. Idle prefixes are evicted until the step fits."""
        first, part = next(iter(plan.items()))
        self.runner.adapt(first.scope.adapter_set)
        while True:
            try:
                if part.start in first.blocks:
                    self._run_block(first, part)
                    return [[]]
                if self.steps.on_gpu and self._can_queue(first, part.end):
                    plan[first] = self._run_queued(first, part)
                    return [[]]
                return self._run_tokens(plan, sample_requests, drafts)
            except KVCacheFull:
                if not self.cache.evict():
                    raise

    def _run_tokens(
        self,
        plan: Plan,
        sample_requests: dict[Task, list[SampleRequest]],
        drafts: dict[Task, Draft],
    ) -> list[list[Sampled]]:
        spans = []
        for task, (start, end, n_outputs) in plan.items():
            guess = drafts[task].tokens if task in drafts else []
            tokens, rows = task.tokens[start:end] + guess, n_outputs + len(guess)
            spans.append(Span(task.seq, task.position(start), tokens, rows, sample_requests[task]))
        began = time.perf_counter()
        sampled = self.runner.step(spans)
        seconds = time.perf_counter() - began
        self.tiers.note_step(sum(len(span.tokens) for span in spans), seconds)
        if self.speculator:
            self.speculator.follow(spans, seconds, all(task.decoding for task in plan))
        return sampled

    def _can_queue(self, task: Task, end: int) -> bool:
        """Whether more of a prompt can follow its first `end` tokens before anything reads the result."""
        alone = self.has_one_task() and not self.speculator
        task.reply.expire(time.monotonic())
        plain = not (
            task.scope.adapter_set or task.over or end in task.blocks or end in task.checkpoints_due
        )
        return alone and plain and end < task.first_logit

    def _run_queued(self, task: Task, part: TokenRange) -> TokenRange:
        """Run batches of a prompt as one step. The GPU computes each while the next is prepared."""
        assert task.slot
        start, end, began = part.start, part.end, time.perf_counter()
        stops = [task.first_logit, *task.blocks, *task.checkpoints_due]
        while True:
            span = Span(task.seq, task.position(start), task.tokens[start:end], 0)
            is_last = not self._can_queue(task, end)
            try:
                if is_last:
                    self.runner.step([span])
                    break
                self.runner.queue(span)
            except KVCacheFull:
                if not self.cache.evict():
                    self.cache.repair(task.slot)
                    raise
                continue
            task.reply.note_evaluated(start)  # the GPU is still computing the rest
            start, end = end, min(end + self.steps.alone, *(at for at in stops if at > end))
        self.tiers.note_step(end - part.start, time.perf_counter() - began)
        return TokenRange(part.start, end, 0)

    def _run_block(self, task: Task, part: TokenRange) -> None:
        assert task.slot
        block = task.media[task.tokens[part.start]]
        if self.steps.on_gpu:
            starts = sorted(start for start in task.blocks if start >= part.start)
            self.runner.encode([task.media[task.tokens[start]] for start in starts])
        try:
            self.runner.step_block(task.seq, task.position(part.start), block)
        except KVCacheFull:
            if block.length <= self.runner.n_batch:
                raise
            # Its first batches went in, so the step must be rolled back and planned again.
            self.cache.repair(task.slot)
            if self.cache.evict():
                raise Stopped from None
            raise
