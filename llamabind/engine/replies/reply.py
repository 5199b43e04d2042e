"""A request's status and output, shared between its producer and its `Generation`.

A `Reply` alone knows how far its request has come. Queues and counts read its `status`, and are
told of its end through `watch`. The first of `finish` and `fail` decides the outcome.
"""

import dataclasses
import enum
import json
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from llamabind.chat.tools.calls import ToolCall
from llamabind.engine.replies.results import Chunk, FinishReason, Result, Timings, Usage
from llamabind.errors import CancelledError, DeadlineError
from llamabind.runtime.threads import raisable

FLUSH_SECONDS = 0.5  # how long the output of a stopped request may take to arrive


class Status(enum.Enum):
    """How far a request has come."""

    PREPARING = enum.auto()
    WAITING = enum.auto()  # for room in the engine
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # it has failed, and its producer is flushing the output
    ENDED = enum.auto()


_TRANSITIONS = {
    Status.PREPARING: {Status.WAITING, Status.STOPPING, Status.ENDED},
    Status.WAITING: {Status.RUNNING, Status.STOPPING, Status.ENDED},
    Status.RUNNING: {Status.WAITING, Status.STOPPING, Status.ENDED},
    Status.STOPPING: {Status.ENDED},
    Status.ENDED: set(),
}
_DONE = (Status.STOPPING, Status.ENDED)


class Reply:
    """One request's status, its output so far, and those who wait for either. Any thread uses it."""

    def __init__(self, seed: int = 0, timeout: float | None = None) -> None:
        self.status = Status.PREPARING
        self.chunks: list[Chunk] = []
        self.usage = Usage()
        self.prompt_progress = 0.0
        self.error: BaseException | None = None
        self.ending: dict[str, Any] = {}
        self._made_at = time.monotonic()
        self.began_at: float | None = None  # when it first ran
        self.first_token_at: float | None = None
        self._ended_at: float | None = None
        self.deadline = math.inf if timeout is None else self._made_at + timeout
        self.echoes = False  # whether the chunks' tokens are the prompt's
        self.streaming = False  # whether anyone reads the chunks
        self.worker: int | None = None  # the thread that must run for it to end
        self.on_stream: Callable[[], object] = lambda: None
        # Asks the producer to flush buffered output. If that takes time it returns False, and
        # the producer calls `fail` or `finish` afterwards.
        self.flush: Callable[[], bool] | None = None
        self.lock = threading.RLock()  # a finalizer may cancel while its thread holds it
        self._seed, self._timeout = seed, timeout
        self._on_chunk: list[Callable[[], object]] = []
        self._on_done: list[Callable[[], object]] = []

    @property
    def done(self) -> bool:
        """Whether the outcome is decided, so that no more work is to go into it."""
        return self.status in _DONE

    def move(self, status: Status) -> bool:
        """Change the status if that transition is allowed. Returns whether it was."""
        with self.lock:
            allowed = status in _TRANSITIONS[self.status]
            if allowed:
                self.status = status
                if status is Status.RUNNING and self.began_at is None:
                    self.began_at = time.monotonic()
                elif status is Status.ENDED:
                    self._ended_at = time.monotonic()
            return allowed

    def watch(self, wake: Callable[[], object], chunks_seen: int | None = None) -> None:
        """Call `wake` when it is done or, given `chunks_seen`, at its next chunk or when it stops."""
        with self.lock:
            if chunks_seen is None and not self.done:
                self._on_done.append(wake)
                return
            if chunks_seen == len(self.chunks) and self.status is not Status.ENDED:
                self._on_chunk.append(wake)
                return
        wake()

    def stream(self) -> None:
        """Somebody has begun to read the chunks."""
        self.streaming = True
        self.on_stream()

    def note_evaluated(self, n_tokens: int) -> None:
        """The KV cache holds its first `n_tokens`. After a preemption it may hold fewer than before."""
        if self.prompt_progress < 1:
            self.set_progress(min(1.0, n_tokens / max(1, self.usage.prompt_tokens)))

    def set_progress(self, share: float) -> bool:
        """Returns whether `prompt_progress` has risen."""
        with self.lock:
            rises = share > self.prompt_progress and not self.done
            if rises:
                self.prompt_progress = share
            return rises

    def add(self, chunk: Chunk) -> None:
        with self.lock:
            if self.status is not Status.ENDED:
                self.chunks.append(chunk)
        self._wake(self._on_chunk)

    def finish(self, finish_reason: FinishReason, **extras: Any) -> None:
        with self.lock:
            if not self.done:
                self.ending = {"finish_reason": finish_reason, **extras}
                self.prompt_progress = 1.0
            self._end()
        self._wake_everyone()

    def fail(self, error: BaseException) -> None:
        with self.lock:
            if self.done:
                self._end()
            else:
                self.error, self.deadline = raisable(error), time.monotonic() + FLUSH_SECONDS
                self.move(Status.STOPPING)
                if self.flush is None or self.flush():
                    self._end()
        self._wake_everyone()

    def cancel(self) -> None:
        with self.lock:
            if not self.done:
                self.fail(CancelledError("The generation was cancelled."))
        self._wake_everyone()

    def expire(self, now: float) -> None:
        """Fail if the timeout has passed, or end if the producer is late with its flush."""
        if now >= self.deadline:
            message = f"The generation ran past its timeout of {self._timeout or 0:g} s."
            self.fail(DeadlineError(message))

    def _end(self) -> None:
        self.move(Status.ENDED)
        self.flush, self.deadline = None, math.inf

    def _wake_everyone(self) -> None:
        self._wake(self._on_done)
        self._wake(self._on_chunk)

    def _wake(self, watchers: list[Callable[[], object]]) -> None:
        """Each is dropped only after its call, so that none is lost to a Ctrl-C."""
        with self.lock:
            while watchers:
                wake = watchers[0]
                wake()
                if watchers and watchers[0] is wake:  # unless it has woken the rest itself
                    del watchers[0]

    def result(self) -> Result:
        """The chunks so far, joined."""
        return Result(
            text="".join(chunk.text for chunk in self.chunks),
            reasoning="".join(chunk.reasoning for chunk in self.chunks),
            tool_calls=self.tool_calls(),
            tokens=tuple(token for chunk in self.chunks for token in chunk.tokens),
            logprobs=tuple(logprob for chunk in self.chunks for logprob in chunk.logprobs),
            usage=self.usage_so_far(),
            seed=self._seed,
            timings=self.timings(),
            **{"finish_reason": None, **self.ending},
        )

    def usage_so_far(self) -> Usage:
        written = 0 if self.echoes else sum(len(chunk.tokens) for chunk in self.chunks)
        return dataclasses.replace(self.usage, completion_tokens=written)

    def timings(self) -> Timings:
        n_tokens = self.usage_so_far().completion_tokens
        end = self._ended_at or time.monotonic()
        first = min(end, self.first_token_at or end)
        began = min(first, self.began_at or first)
        rate = max(0, n_tokens - 1) / (end - first) if end > first else 0.0
        return Timings(began - self._made_at, first - began, end - first, end - self._made_at, rate)

    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls whose arguments are complete."""
        calls: dict[tuple[int, str, str], list[str]] = {}
        for chunk in self.chunks:
            for delta in chunk.tool_calls:
                calls.setdefault((delta.index, delta.id, delta.name), []).append(delta.arguments)
        whole = []
        for (_, call_id, name), parts in calls.items():
            try:
                arguments = json.loads("".join(parts))
            except (ValueError, RecursionError):
                continue
            if isinstance(arguments, dict):
                whole.append(ToolCall(call_id, name, arguments))
        return tuple(whole)
