"""The one thread that runs the model. Each `step` schedules a batch, runs it and records the results."""

import contextlib
import dataclasses
import functools
import logging
import queue
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import TypeVar

from llamabind.backend.runner import (
    KVCacheFull,
    NotFinite,
    Runner,
    Sampled,
    SampleRequest,
    Stopped,
)
from llamabind.backend.settings import CELL_BLOCK
from llamabind.engine.cache.disk import DiskTier
from llamabind.engine.cache.prefix_cache import PrefixCache
from llamabind.engine.cache.ram import RamTier
from llamabind.engine.cache.tier_manager import TierManager
from llamabind.engine.executor import Executor, Plan
from llamabind.engine.replies.reply import Reply, Status
from llamabind.engine.scheduler import Scheduler, StepSizes, TokenRange
from llamabind.engine.speculation.drafters import Drafter
from llamabind.engine.speculation.speculator import Draft, Speculator
from llamabind.engine.tasks.task import Outcome, Task
from llamabind.errors import (
    ClosedError,
    ContextOverflowError,
    DeviceLostError,
    Error,
    NativeError,
    OutOfMemoryError,
)
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import Future, refuse_deadlock, start_thread, waiting_for

T = TypeVar("T")


class Worker:
    """Owns the runner, the cache and the tasks. Other threads use `submit`, `call` and the statistics."""

    def __init__(
        self,
        life: Lifetime,
        runner: Runner,
        max_parallel: int,
        n_scratch: int,
        drafter: Drafter | None,
        steps: StepSizes,
        ram: RamTier,
        disk: DiskTier | None,
    ) -> None:
        self.runner, self._steps = runner, steps
        self.cache = PrefixCache(drafter.kv_cache(runner) if drafter else runner, n_scratch)
        self.scheduler: Scheduler[Task] = Scheduler(
            self.cache, runner.n_ctx, max_parallel, runner.n_batch, runner.n_outputs
        )
        self.tiers = TierManager(self.cache, runner, ram, disk)
        self.scheduler.recall = self.tiers.recall
        self.speculator = Speculator(drafter, self.cache, runner) if drafter else None
        self.totals: Counter[str] = Counter()
        self.thread: int | None = None
        self._life = life
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)  # tokens and seconds of steps
        self._running: list[Task] = []  # the tasks of the current step, if it can be aborted
        self._some_stopped = False  # whether a request has failed since the queue was last swept
        self._executor = Executor(
            runner,
            self.cache,
            self.tiers,
            self.speculator,
            steps,
            lambda: len(self.scheduler.active) == 1 and self._inbox.empty(),
        )

    # For any thread.

    def start(self) -> None:
        wake = functools.partial(self._inbox.put, lambda: None)
        self._life.on_close.append(wake)
        if self.tiers.disk:
            self.tiers.disk.wake = wake
        self.thread = start_thread("engine", self._run).ident

    def submit(self, task: Task) -> None:
        reply = task.reply
        with reply.lock:
            if reply.move(Status.WAITING):
                reply.watch(functools.partial(self._notice, reply))
                self._inbox.put(functools.partial(self._enqueue, task))

    def post(self, function: Callable[[], None]) -> None:
        """Run a function between two steps, without waiting for it."""
        self._inbox.put(function)

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between two steps, and wait for it."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.fail(error)

        with waiting_for(self.thread):
            refuse_deadlock(self.thread)
            self._inbox.put(run)
            return future.result(self._life.check)

    @property
    def tokens_per_second(self) -> float:
        recent = list(self._recent)
        return sum(n for n, _ in recent) / sum(t for _, t in recent) if recent else 0.0

    def _notice(self, reply: Reply) -> None:
        if reply.error:
            self._some_stopped = True
            self._stop_if_unwanted()

    def _stop_if_unwanted(self) -> None:
        """Abort the step if all its requests are done. Any other step would have to run again."""
        running = self._running
        if running and all(task.reply.done for task in running) and running is self._running:
            self.runner.stop.set()

    # The worker's own thread.

    def _run(self) -> None:
        try:
            self._life.run(self._loop)
        except ClosedError:
            pass
        except DeviceLostError as error:
            self._life.failure = DeviceLostError(*error.args)  # without the frames of this thread
            self._life.close(wait=False)
        except BaseException:
            # Closing fails every open request, where a dead thread would leave them waiting.
            logging.getLogger("llamabind").exception("The engine's worker failed")
            self._life.close(wait=False)

    def _loop(self) -> None:
        with self.tiers:
            while not self._life.closed:
                self.tiers.back_up()
                if self.scheduler.active or self.scheduler.waiting:
                    self.step()
                else:
                    self.tiers.on_idle()
                    self._inbox.get()()

    def step(self) -> None:
        began = time.monotonic()
        plan, sample_requests = self._schedule(began)
        if not plan:
            if self.tiers.disk and self.tiers.disk.is_reading:
                with contextlib.suppress(queue.Empty):
                    self._inbox.get(timeout=0.05)()  # not for long: a request may be cancelled
            return
        drafts = self.speculator.drafts(plan) if self.speculator else {}
        sampled = self._evaluate(plan, sample_requests, drafts)
        if sampled is None:
            return
        for (task, part), its_tokens in zip(plan.items(), sampled, strict=True):
            self._record(task, part, its_tokens, drafts.get(task))
        generated = sum(map(self._collect, plan))
        self._recent.append((generated, max(time.monotonic() - began, 1e-6)))
        self._sweep()

    # Schedule.

    def _enqueue(self, task: Task) -> None:
        if not task.reply.done:
            self.scheduler.add(task)

    def _schedule(self, now: float) -> tuple[Plan, dict[Task, list[SampleRequest]]]:
        """Plan the next step, and what each task will sample from its logits."""
        while not self._inbox.empty():
            self._inbox.get()()
        self._admit(now)
        streams = any(task.decoding and task.reply.streaming for task in self.scheduler.active)
        plan = self.scheduler.plan(self._steps, streams)
        if self._steps.evicts_idle and self._evict_idle():
            return {}, {}  # the next step plans again, from what the slots now hold
        if self._steps.parallel_masks:
            matchers = [t.masking for t, part in plan.items() if part.n_outputs and t.masking]
            if len(matchers) > 1:
                matchers[0].compute_masks(matchers)
        sample_requests = {}
        for task, part in list(plan.items()):
            self._count(task)
            task.reply.note_evaluated(part.start)  # at first, its cached prefix
            try:
                sample_requests[task] = (
                    task.sample_requests(part.n_outputs) if part.n_outputs else []
                )
            except Exception as error:
                task.reply.fail(error)
                del plan[task]
        return plan, sample_requests

    def _evict_idle(self) -> bool:
        """Move idle prefixes to RAM once every task has a slot. Returns whether it compacted a slot."""
        active = self.scheduler.active
        if not (self.tiers.ram.limit and active) or any(t.scratch or not t.slot for t in active):
            return False
        if self.scheduler.queue.ahead:  # the labels of `choices` read only from the KV cache
            return False
        freed = self.cache.evict_idle()
        held = [slot for slot in self.cache.slots if slot.tokens]
        # Attention reads up to the last cell in use, so the freed cells before it still cost.
        if self.speculator or len(held) != 1 or freed < max(CELL_BLOCK, len(held[0].tokens) // 4):
            return False
        with contextlib.suppress(MemoryError, NativeError):
            self.cache.compact(held[0])
        return True

    def _admit(self, now: float) -> None:
        for active in self.scheduler.active:
            active.reply.expire(now)
        self._sweep()
        while task := self.scheduler.admit():
            task.reply.expire(now)
            task.reply.move(Status.RUNNING)
            try:
                if not task.over:
                    task.begin()
            except Exception as error:
                task.reply.fail(error)
            if task.over:
                self._sweep()

    # Run.

    def _evaluate(
        self,
        plan: Plan,
        sample_requests: dict[Task, list[SampleRequest]],
        drafts: dict[Task, Draft],
    ) -> list[list[Sampled]] | None:
        """What each task sampled. If the step fails, this cleans up for the next and returns None."""
        seqs = [task.seq for task in plan]
        self.runner.stop.clear()
        if self._life.closed:  # the line above may have undone close()'s signal
            return None
        if not self.runner.moves_idle_states(seqs):  # aborting would lose other sequences' states
            self._running = list(plan)
            self._stop_if_unwanted()
        try:
            return self._executor.run(plan, sample_requests, drafts)
        except KVCacheFull:
            self._make_room(bool(drafts))
        except DeviceLostError:
            raise
        except (Stopped, NativeError, OutOfMemoryError) as error:
            if self.runner.must_clear_kv(error, seqs):
                self.runner.clear()
                for slot in self.cache.slots:
                    self.cache.clear(slot)
            else:
                for seq in seqs:
                    self.cache.repair(self.cache.slots[seq])
            if drafts and self.speculator and isinstance(error, NotFinite):
                self.speculator.rest()  # a drafted token may be the cause
            elif not isinstance(error, Stopped):
                self._blame(list(plan), error)
        finally:
            self._running = []
        return None

    def _make_room(self, had_drafts: bool) -> None:
        """The step does not fit, even with every idle sequence evicted."""
        if had_drafts and self.speculator:
            self.speculator.rest()
        elif not self.scheduler.preempt():
            [only] = self.scheduler.active
            only.reply.fail(ContextOverflowError("The KV cache is full. Raise n_ctx."))

    def _blame(self, tasks: list[Task], error: Error) -> None:
        if len(tasks) == 1:
            tasks[0].reply.fail(error)
        for task in tasks:
            task.suspect = True  # each runs alone next, to find which one caused the error

    # Record.

    def _record(
        self, task: Task, part: TokenRange, sampled: list[Sampled], draft: Draft | None
    ) -> None:
        n_read = 0
        try:
            self.scheduler.record(task, part)
            task.reply.note_evaluated(part.end)
            for each in sampled:
                if each.error:
                    raise each.error
            if sampled and not task.over:
                task.record(sampled, self.runner.sample)
            if draft:
                n_read = self._follow_draft(task, part, sampled[-1].row, draft)
        except BaseException as error:  # whatever a sampler function raised
            task.reply.fail(error)
        if draft and self.speculator:
            self.speculator.settle(task, part, draft, n_read)

    def _follow_draft(self, task: Task, part: TokenRange, row: int, draft: Draft) -> int:
        """Keep sampling while the tokens match the draft. Returns how many draft rows were used."""
        n_read = 0
        while not task.over:
            written = task.tokens[part.end :]
            if written != draft.tokens[: len(written)]:
                break
            [sample_request], n_read = task.sample_requests(1), len(written)
            task.record([self.runner.sample(row + n_read, sample_request)], self.runner.sample)
        return n_read

    def _sweep(self) -> None:
        """Take out the tasks that are over. A reply finishes only once its slot is free."""
        gone = []
        if self._some_stopped:
            self._some_stopped = False
            gone = self.scheduler.withdraw(lambda task: task.over)
        for task in [task for task in self.scheduler.active if task.over]:
            self.scheduler.remove(task)
            gone.append(task)
            if task.outcome and not task.reply.done:
                self._carry_out(task, task.outcome)
            task.outcome = None  # it would keep the followers alive
        for task in gone:
            if task.reply.done and task.scope.private:
                self.cache.forget(task.scope)

    def _carry_out(self, task: Task, outcome: Outcome) -> None:
        for follower in outcome.followers:
            self.scheduler.add(follower)
        if outcome.ending:
            task.generated += outcome.generated
            self._count(task)
            self._collect(task)
            task.reply.finish(**outcome.ending)

    def _count(self, task: Task) -> None:
        """Add a request to the statistics, once it is known how much of its prompt was cached."""
        if task.counted:
            return
        task.counted = True
        usage = task.reply.usage
        cached = min(task.reused, usage.prompt_tokens)
        task.reply.usage = dataclasses.replace(usage, cached_tokens=cached)
        self.totals.update(requests=1, prompt_tokens=usage.prompt_tokens, cached_tokens=cached)
        if cached:
            self.totals.update(["cache_hits", f"{task.tier}_hits"])

    def _collect(self, task: Task) -> int:
        generated, task.generated = task.generated, 0
        self.totals["completion_tokens"] += generated
        return generated
