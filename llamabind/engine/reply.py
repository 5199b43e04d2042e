"""Where a request's output collects, between whoever produces it and its `Generation`.

The first of `finish`, `fail` and `cancel` decides the outcome; later output is dropped.
"""

import dataclasses
import json
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from llamabind.engine.results import Chunk, FinishReason, Result, ToolCall, Usage
from llamabind.errors import CancelledError, DeadlineError


class Reply:
    def __init__(self, seed: int = 0, timeout: float | None = None) -> None:
        self.chunks: list[Chunk] = []
        self.usage = Usage()
        self.done = False
        self.running = False  # as opposed to queued
        self.counted = False  # in the engine's statistics
        self.streaming = False  # whether anyone reads the chunks
        self.on_stream: Callable[[], object] = lambda: None
        self.loose = False  # whether a grammar that may drop keywords enforces the schema
        self.error: BaseException | None = None
        self.ending: dict[str, Any] = {}
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._seed, self._timeout = seed, timeout
        self._lock = threading.RLock()  # a finalizer may cancel while its thread holds it
        self._on_chunk: list[Callable[[], object]] = []
        self._on_done: list[Callable[[], object]] = []

    def watch(self, wake: Callable[[], object], chunks_seen: int | None = None) -> None:
        """Call `wake` once: at the end or, given a count, as soon as there are more chunks."""
        with self._lock:
            if not self.done and (chunks_seen is None or chunks_seen == len(self.chunks)):
                (self._on_done if chunks_seen is None else self._on_chunk).append(wake)
                return
        wake()

    def stream(self) -> None:
        """Somebody has begun to read the chunks."""
        self.streaming = True
        self.on_stream()

    def add(self, chunk: Chunk) -> None:
        with self._lock:
            if self.done:
                return
            self.chunks.append(chunk)
            wakers, self._on_chunk = self._on_chunk, []
        for wake in wakers:
            wake()

    def finish(self, finish_reason: FinishReason, **extras: Any) -> None:
        self._end(None, {"finish_reason": finish_reason, **extras})

    def fail(self, error: BaseException) -> None:
        self._end(error, {})

    def cancel(self) -> None:
        if not self.done:
            self.fail(CancelledError("The generation was cancelled."))

    def expire(self, now: float) -> None:
        if now >= self.deadline:
            self.fail(DeadlineError(f"The generation ran past its timeout of {self._timeout:g} s."))

    def _end(self, error: BaseException | None, ending: dict[str, Any]) -> None:
        with self._lock:
            if self.done:
                return
            self.error, self.ending, self.done = error, ending, True
            wakers, self._on_done, self._on_chunk = self._on_done + self._on_chunk, [], []
        for wake in wakers:
            wake()

    def result(self) -> Result:
        """The chunks so far, joined."""
        tokens = tuple(token for chunk in self.chunks for token in chunk.tokens)
        return Result(
            text="".join(chunk.text for chunk in self.chunks),
            reasoning="".join(chunk.reasoning for chunk in self.chunks),
            tool_calls=self.tool_calls(),
            tokens=tokens,
            logprobs=tuple(logprob for chunk in self.chunks for logprob in chunk.logprobs),
            usage=dataclasses.replace(self.usage, completion_tokens=len(tokens)),
            seed=self._seed,
            **{"finish_reason": None, **self.ending},
        )

    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls whose arguments are whole."""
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
