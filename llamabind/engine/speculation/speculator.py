"""Adding drafts to a step, and rolling back the tokens that the model rejects.

Each row of logits is sampled exactly as it would be without a draft, and a row counts only if the
tokens before it are the ones that were sampled. So the output's distribution does not change.
"""

import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from llamabind.backend.runner import Runner, Span
from llamabind.engine.cache.prefix_cache import PrefixCache
from llamabind.engine.scheduler import TokenRange
from llamabind.engine.speculation.drafters import Drafter
from llamabind.engine.speculation.planner import DraftPlanner
from llamabind.engine.tasks.task import Task
from llamabind.tokens import common_length


class Draft(NamedTuple):
    """Tokens that a step evaluates after a task's own, on the chance that they are right."""

    tokens: list[int]
    kind: Hashable
    state: Any = None  # from before the step, for a model that cannot roll it back


class Speculator:
    """The worker's side of speculation: whether to draft, and what to keep."""

    def __init__(self, drafter: Drafter, cache: PrefixCache, runner: Runner) -> None:
        self.planner = DraftPlanner(drafter.priors)
        self.accepted = 0
        self._drafter, self._cache, self._runner = drafter, cache, runner
        self._n_outputs, self._undoable = runner.n_outputs, runner.undoable
        # A second micro-batch could overwrite cells of a sliding window that a rollback needs.
        self._n_batch = runner.n_ubatch if runner.weights.window else runner.n_batch
        self._rest = 0

    def rest(self) -> None:
        """Pause drafting, because drafts did not fit or were in a step that failed."""
        self._rest = 64

    def follow(self, spans: Sequence[Span], seconds: float, decoding: bool) -> None:
        """Called after each step. Only decoding steps are timed, since prefills cost differently."""
        began = time.perf_counter()
        self._drafter.follow(spans)
        if decoding:
            size = sum(len(span.tokens) for span in spans)
            self.planner.costs.record(size, seconds + time.perf_counter() - began)

    def drafts(self, plan: dict[Task, TokenRange]) -> dict[Task, Draft]:
        self._rest = max(0, self._rest - 1)
        self.planner.age()
        streams = [task for task, part in plan.items() if task.decoding and part.n_outputs]
        if self._rest or not streams:
            return {}
        drafts = {}
        size = sum(part.end - part.start for part in plan.values())
        expected = float(len(streams))  # tokens that the step should yield
        rows = self._n_outputs - sum(max(1, part.n_outputs) for part in plan.values())
        for task in streams:
            kind = None if task.checkpoints_due else self._drafter.kind(task)
            if kind is None:
                continue
            limit = max(0, min(rows, self._n_batch - size, task.room - 1, self._drafter.longest))
            per_token = self._drafter.seconds_per_token
            length, gain = self.planner.length(kind, limit, size, expected, per_token)
            tokens = self._drafter.draft(task, length) if length else []
            if not tokens:
                continue
            drafts[task] = Draft(tokens, kind)
            size, expected, rows = size + len(tokens), expected + gain, rows - len(tokens)
        if self._cache.kv_cache.needs_checkpoints:
            self._take_checkpoints(plan, drafts)
        return drafts

    def _take_checkpoints(self, plan: dict[Task, TokenRange], drafts: dict[Task, Draft]) -> None:
        """Save the state before each draft that the model could not otherwise roll back."""
        lengths = {task: part.end - part.start for task, part in plan.items()}
        for task, draft in drafts.items():
            lengths[task] += len(draft.tokens)
        undoable = self._undoable if self._runner.keeps_earlier_states(lengths.values()) else 0
        for task, draft in drafts.items():
            if lengths[task] > undoable:
                state = self._cache.kv_cache.snapshot(task.seq, partial=True)
                drafts[task] = draft._replace(state=state)

    def settle(self, task: Task, part: TokenRange, draft: Draft, n_read: int) -> None:
        """Keep only the accepted part of the draft in the slot, once the task has sampled.

        It used the logits of `n_read` drafted tokens. A task that is over keeps just those, so
        that the prefix cache holds what it would without drafts.
        """
        slot, kv_cache = task.slot, self._cache.kv_cache
        assert slot
        confirmed = common_length(task.tokens[part.end :], draft.tokens)
        self.planner.record(draft.kind, len(draft.tokens), confirmed)
        self.accepted += confirmed
        kept = n_read if task.over else min(confirmed, max(0, task.first_logit - part.end))
        slot.tokens += draft.tokens[:kept]
        self._drafter.accept(slot.seq, kept)
        if kept == len(draft.tokens):
            return
        if draft.state is not None:
            del slot.tokens[part.start :]  # the next step evaluates the confirmed tokens again
        restored = draft.state is None or kv_cache.restore(slot.seq, draft.state, partial=True)
        if not restored or not kv_cache.truncate(slot.seq, task.position(len(slot.tokens))):
            self._cache.clear(slot)
            self._undoable = 0  # this cost the whole sequence, so take checkpoints from now on
