"""Writes the response of /v1/messages, as one body or as a stream of events."""

from collections.abc import Iterator
from typing import Any

import llamabind as lb
from llamabind.protocols.answers import block_deltas, event, timings
from llamabind.protocols.engine_call import ResponseInfo

Json = dict[str, Any]
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """One answer, of at most `limit` tokens. An event's name is its "type"."""

    def __init__(self, limit: int, head: ResponseInfo) -> None:
        self._limit, self._has_begun = limit, False
        self._head = {"id": f"msg_{head.id}", "type": "message", "role": "assistant"}
        self._head["model"] = head.model
        self._index, self._block = -1, tuple[str, ...]()

    def whole(self, results: list[lb.Result]) -> Json:
        [result] = results
        texts = {"reasoning": result.reasoning, "text": result.text}
        blocks = [_block((kind,), text) for kind, text in texts.items() if text]
        blocks += [_block(("call", c.id, c.name), c.arguments) for c in result.tool_calls]
        return self._head | {"content": blocks, **self._ending(result), **_totals(result)}

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[str]:
        return (event(body, body["type"]) for body in self._events(item, usage))

    def _events(self, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {
                "type": "message_start",
                "message": self._head | empty | {"usage": _usage(usage)},
            }
        if isinstance(item, lb.Result):
            yield from self._close_block()
            yield {"type": "message_delta", "delta": self._ending(item), **_totals(item)}
            yield {"type": "message_stop"}
            return
        for delta in block_deltas(item):
            if delta.block != self._block:
                yield from self._close_block()
                self._index, self._block = self._index + 1, delta.block
                yield self._block_event("start", content_block=_block(self._block, None))
            kind, key = _DELTAS[self._block[0]]
            yield self._block_event("delta", delta={"type": kind, key: delta.text})

    def _ending(self, result: lb.Result) -> Json:
        is_full = result.usage.completion_tokens < self._limit
        length_reason = "model_context_window_exceeded" if is_full else "max_tokens"
        reason = {"length": length_reason, "tool_calls": "tool_use"}.get(
            str(result.finish_reason), "end_turn"
        )
        return {
            "stop_reason": "stop_sequence" if result.stop else reason,
            "stop_sequence": result.stop,
        }

    def _close_block(self) -> Iterator[Json]:
        if self._block:
            yield self._block_event("stop")

    def _block_event(self, stage: str, **body: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": self._index, **body}


def _block(block: tuple[str, ...], content: Any) -> Json:
    if block[0] == "call":
        return {"type": "tool_use", "id": block[1], "name": block[2], "input": content or {}}
    if block[0] == "text":
        return {"type": "text", "text": content or ""}
    return {"type": "thinking", "thinking": content or "", "signature": ""}


def _totals(result: lb.Result) -> Json:
    return {"usage": _usage(result.usage), **timings(result)}


def _usage(usage: lb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
    }
