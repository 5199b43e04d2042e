"""The one thread that runs the model: schedule, run, record."""

import dataclasses
import functools
import logging
import queue
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, TypeVar

from llamabind.backend.runner import PoolFull, Runner, Span, Stopped
from llamabind.capi import ffi, lib
from llamabind.engine.generation import refuse_deadlock
from llamabind.engine.reply import Reply, Status
from llamabind.engine.schedule.cache import Cache
from llamabind.engine.schedule.scheduler import CHUNK, FLOWING_CHUNK, Piece, Scheduler
from llamabind.engine.speculation.drafters import Drafter
from llamabind.engine.speculation.speculator import Draft, Speculator
from llamabind.engine.tasks.task import Draw, Outcome, Task
from llamabind.errors import ClosedError, ContextOverflowError, NativeError
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import start_thread

T = TypeVar("T")


class Worker:
    """Other threads use only `submit`, `call` and the statistics."""

    def __init__(
        self,
        life: Lifetime,
        runner: Runner,
        max_parallel: int,
        n_scratch: int,
        drafter: Drafter | None,
    ) -> None:
        self.runner = runner
        self.cache = Cache(drafter.pool(runner) if drafter else runner, n_scratch)
        self.speculator = drafter and Speculator(drafter, self.cache, runner)
        self.totals: Counter[str] = Counter()
        self._life = life
        self._scheduler: Scheduler[Task] = Scheduler(
            self.cache, runner.n_ctx, max_parallel, runner.n_batch, runner.n_outputs
        )
        self._inbox: queue.SimpleQueue[Task | Callable[[], None] | None] = queue.SimpleQueue()
        self._recent: deque[tuple[int, float]] = deque(maxlen=32)  # tokens and seconds of steps
        self._running: list[Task] = []  # those of the present step, if it may be broken off
        self._some_stopped = False  # whether a request has failed since the queue was last swept
        life.on_close.append(lambda: self._inbox.put(None))
        self.thread = start_thread("engine", self._run).ident

    def submit(self, task: Task) -> None:
        reply = task.reply
        with reply.lock:
            if reply.move(Status.WAITING):
                reply.watch(functools.partial(self._notice, reply))
                self._inbox.put(task)

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between two steps, and wait for it."""
        refuse_deadlock(self.thread)
        results: list[T] = []
        errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def run() -> None:
            try:
                results.append(function())
                errors.put(None)
            except BaseException as error:
                errors.put(error)

        self._inbox.put(run)
        while True:
            try:
                error = errors.get(timeout=0.1)
            except queue.Empty:
                self._life.check()
                continue
            if error:
                raise error
            return results[0]

    def _notice(self, reply: Reply) -> None:
        if reply.error:
            self._some_stopped = True
            self._stop_if_unwanted()

    def _stop_if_unwanted(self) -> None:
        """Break off the step if nobody is left who wants it. A wanted one would be run again."""
        running = self._running
        if running and all(task.reply.done for task in running) and running is self._running:
            self.runner.stop[0] = 1

    @property
    def tokens_per_second(self) -> float:
        recent = list(self._recent)
        return sum(n for n, _ in recent) / sum(t for _, t in recent) if recent else 0.0

    def _run(self) -> None:
        try:
            self._life.run(self._loop)
        except ClosedError:
            pass
        except BaseException:
            # Closing fails every open request, where a dead thread would leave them waiting.
            logging.getLogger("llamabind").exception("The engine's worker failed")
            self._life.close(wait=False)

    def _loop(self) -> None:
        while not self._life.closed:
            self._receive()
            self.step()

    def _receive(self) -> None:
        scheduler = self._scheduler
        while not (self._inbox.empty() and (scheduler.active or scheduler.waiting)):
            item = self._inbox.get()
            if item is None:
                return
            if not isinstance(item, Task):
                item()
            elif not item.reply.done:
                scheduler.waiting.append(item)
            del item  # or it would live until the next one came

    def step(self) -> None:
        start = time.monotonic()
        self._admit(start)
        streams = any(task.flowing and task.reply.streaming for task in self._scheduler.active)
        plan = self._scheduler.plan(FLOWING_CHUNK if streams else CHUNK)
        wanted: dict[Task, list[Draw]] = {}
        for task, piece in list(plan.items()):
            self._count(task)
            try:
                wanted[task] = task.draws(piece) if piece.n_outputs else []
            except Exception as error:
                task.reply.fail(error)
                del plan[task]
        if not plan:
            return
        drafts = self.speculator.drafts(plan) if self.speculator else {}
        # `flat` keeps alive what the native draws point to.
        flat: list[Draw] = []
        firsts, row = {}, 0
        for task, mine in wanted.items():
            firsts[task] = len(flat), row
            flat += [{**draw, "output": row + i} for i, draw in enumerate(mine)]
            row += len(mine) + (len(drafts[task].tokens) if task in drafts else 0)
        draws = ffi.new("lb_draw[]", flat)
        if not self._evaluate(plan, drafts, draws):
            return

        for task, piece in plan.items():
            first, row = firsts[task]
            self._record(
                task,
                piece,
                [draws[first + i] for i in range(piece.n_outputs)],
                row,
                drafts.get(task),
            )
        self._recent.append((sum(map(self._collect, plan)), max(time.monotonic() - start, 1e-6)))
        self._sweep()

    def _record(
        self, task: Task, piece: Piece, draws: list[Any], row: int, draft: Draft | None
    ) -> None:
        try:
            self._scheduler.record(task, piece)
            if draws and not task.over:
                task.record(draws, functools.partial(self._redraw, row))
            # While the task writes what the draft guessed, the logits for its next token are at hand.
            while (
                draft
                and not task.over
                and (new := task.tokens[piece.end :]) == draft.tokens[: len(new)]
            ):
                redraw = functools.partial(self._redraw, row + len(new))
                task.record([redraw(draw) for draw in task.draws(piece)], redraw)
        except BaseException as error:  # whatever a sampler function raised
            task.reply.fail(error)
        if draft and self.speculator:
            self.speculator.settle(task, piece, draft)

    def _admit(self, now: float) -> None:
        for running in self._scheduler.active:
            running.reply.expire(now)
        self._sweep()
        while task := self._scheduler.admit():
            task.reply.expire(now)
            try:
                task.reply.move(Status.RUNNING)
                if not task.over:
                    task.begin()
            except Exception as error:
                task.reply.fail(error)
            if task.over:
                self._sweep()

    def _evaluate(self, plan: dict[Task, Piece], drafts: dict[Task, Draft], draws: Any) -> bool:
        seqs = [task.slot.seq for task in plan if task.slot]
        self.runner.stop[0] = 0
        if self._life.closed:
            return False
        if not self.runner.moves_idle_states(seqs):  # breaking off would cost others their states
            self._running = list(plan)
            self._stop_if_unwanted()
        try:
            while True:
                try:
                    self._run_plan(plan, drafts, draws)
                    return True
                except PoolFull:
                    if not self.cache.evict():
                        raise
        except PoolFull:
            if drafts and self.speculator:
                self.speculator.rest()
            elif newest := self._scheduler.set_aside():
                newest.reply.move(Status.WAITING)
            else:
                self._scheduler.active[0].reply.fail(
                    ContextOverflowError("The KV cache is full. Raise n_ctx.")
                )
        except (Stopped, NativeError) as error:
            for seq in self.runner.spoilt_by(error, seqs):
                self.cache.repair(self.cache.slots[seq])
            if isinstance(error, NativeError):
                for task in plan:
                    task.suspect = True  # each runs alone next, to find whose fault it is
                    if len(plan) == 1:
                        task.reply.fail(error)
        finally:
            self._running = []
        return False

    def _run_plan(self, plan: dict[Task, Piece], drafts: dict[Task, Draft], draws: Any) -> None:
        runner, spans = self.runner, []
        runner.adapt(next(iter(plan)).scope.blend)
        for task, (start, end, n_outputs) in plan.items():
            assert task.slot
            seq, pos = task.slot.seq, task.position(start)
            if start in task.blocks:
                block = task.media[task.tokens[start]]
                status = lib.lb_media_step(runner.context, block.projector, block.chunk, seq, pos)
                if status == lib.LB_FULL and block.length > runner.n_batch:
                    self.cache.repair(task.slot)  # its first batches went in
                    raise Stopped if self.cache.evict() else PoolFull
                return runner.check(status)
            guess = drafts[task].tokens if task in drafts else []
            spans.append(Span(seq, pos, task.tokens[start:end] + guess, n_outputs + len(guess)))
        began = time.perf_counter()
        runner.step(spans, draws)
        if self.speculator:
            flowing = all(task.flowing for task in plan)
            self.speculator.follow(spans, time.perf_counter() - began, flowing)
        return None

    def _redraw(self, output: int, fields: Draw) -> Any:
        """Another draw from a row of the last step."""
        draw = ffi.new("lb_draw *", fields)
        self._kept = fields  # until the caller has read the result
        lib.lb_draw_from(
            draw, lib.lb_logits(self.runner.context, output), self.runner.weights.vocab.size
        )
        return draw

    def _count(self, task: Task) -> None:
        reply = task.reply
        if not task.counted:
            task.counted = True
            cached = min(task.reused, reply.usage.prompt_tokens)
            reply.usage = dataclasses.replace(reply.usage, cached_tokens=cached)
            self.totals.update(
                requests=1,
                cache_hits=int(cached > 0),
                prompt_tokens=reply.usage.prompt_tokens,
                cached_tokens=cached,
            )

    def _collect(self, task: Task) -> int:
        generated, task.generated = task.generated, 0
        self.totals["completion_tokens"] += generated
        return generated

    def _sweep(self) -> None:
        """Take out the tasks that are over. A reply finishes only once its slot is free."""
        scheduler, gone = self._scheduler, []
        if self._some_stopped:
            self._some_stopped = False
            gone = scheduler.withdraw(lambda task: task.over)
        for task in [task for task in scheduler.active if task.over]:
            scheduler.remove(task)
            gone.append(task)
            if task.outcome and not task.reply.done:
                self._follow(task, task.outcome)
            task.outcome = None  # it would keep the followers alive
        for task in gone:
            if task.reply.done and task.scope.private:
                self.cache.forget(task.scope)

    def _follow(self, task: Task, outcome: Outcome) -> None:
        self._scheduler.waiting.extendleft(reversed(outcome.followers))
        if outcome.ending:
            task.generated += outcome.generated
            self._count(task)
            self._collect(task)
            task.reply.finish(**outcome.ending)
