"""Writes the response of /v1/responses, as one body or as a stream of events."""

import json
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import llamabind as lb
from llamabind.protocols.answers import BlockDelta, block_deltas, event, timings
from llamabind.protocols.engine_call import ResponseInfo

Json = dict[str, Any]


class DeclaredTool(NamedTuple):
    """A tool as the client knows it. A custom one takes free text, which the model gives as `input`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def _call_item(call_id: str, tool: DeclaredTool) -> Json:
    kind, key = ("custom_tool_call", "input") if tool.is_custom else ("function_call", "arguments")
    item = {"type": kind, "call_id": call_id, "name": tool.name, key: ""}
    return item | {"namespace": tool.namespace} if tool.namespace else item


def _free_text(arguments: str) -> str:
    try:
        return str(json.loads(arguments)["input"])
    except (ValueError, LookupError, TypeError):  # it was cut short
        return arguments


class ResponseWriter:
    """The output items, and the events that build them."""

    def __init__(self, tools: dict[str, DeclaredTool], echoed: Json, head: ResponseInfo) -> None:
        """`tools` is keyed by the names that the model sees. `echoed` has the request's fields to repeat."""
        self._call_id, self._numbers, self._tools = head.id, head.numbers, tools
        self._head = {
            "id": f"resp_{head.id}",
            "object": "response",
            "model": head.model,
            **echoed,
        }
        self._head["created_at"], self._has_begun = head.created, False
        self._items: list[Json] = []
        self._block: tuple[str, ...] = ()
        self._texts: list[str] = []

    @property
    def _is_custom(self) -> bool:
        return bool(self._items[-1]["type"] == "custom_tool_call")

    @property
    def _event_prefix(self) -> str:
        if self._is_custom:
            return "custom_tool_call_input"
        return {
            "reasoning": "reasoning_text",
            "text": "output_text",
            "call": "function_call_arguments",
        }[self._block[0]]

    @property
    def _location(self) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return place if self._block[0] == "call" else place | {"content_index": 0, "logprobs": []}

    def _part(self, text: str) -> Json:
        return {"type": self._event_prefix, "text": text, "annotations": [], "logprobs": []}

    def _add(self, delta: BlockDelta) -> Iterator[tuple[str, Json]]:
        if delta.block != self._block:
            yield from self._close(None)
            self._block, self._texts, (kind, *call) = delta.block, [], delta.block
            item: Json = {"id": f"item_{self._call_id}_{len(self._items)}", "status": "in_progress"}
            if call:
                item |= _call_item(call[0], self._tools.get(call[1], DeclaredTool(call[1])))
            else:
                item |= (
                    {"type": "message", "role": "assistant"}
                    if kind == "text"
                    else {"type": kind, "summary": []}
                )
                item["content"] = []
            self._items.append(item)
            yield "output_item.added", {"output_index": len(self._items) - 1, "item": item}
            if not call:
                yield "content_part.added", self._location | {"part": self._part("")}
        self._texts.append(delta.text)
        if (
            not self._is_custom
        ):  # a custom tool's text is sent at the end, once its JSON can be parsed
            yield f"{self._event_prefix}.delta", self._location | {"delta": delta.text}

    def _close(self, result: lb.Result | None) -> Iterator[tuple[str, Json]]:
        if not self._block:
            return
        item, text = self._items[-1], "".join(self._texts)
        item["status"] = (
            "incomplete" if result and result.finish_reason == "length" else "completed"
        )
        if self._is_custom:
            item["input"] = text = _free_text(text)
            yield f"{self._event_prefix}.delta", self._location | {"delta": text}
            yield f"{self._event_prefix}.done", self._location | {"input": text}
        elif self._block[0] == "call":
            item["arguments"] = text
            yield (
                f"{self._event_prefix}.done",
                self._location | {"arguments": text, "name": item["name"]},
            )
        else:
            item["content"] = [self._part(text)]
            yield f"{self._event_prefix}.done", self._location | {"text": text}
            yield "content_part.done", self._location | {"part": self._part(text)}
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[str]:
        for kind, body in self._events(item):
            name = f"response.{kind}"
            yield event({"type": name, "sequence_number": next(self._numbers), **body}, name)

    def _events(self, item: lb.Chunk | lb.Result) -> Iterator[tuple[str, Json]]:
        for kind in () if self._has_begun else ("created", "in_progress"):
            yield kind, {"response": self._head | {"status": "in_progress", "output": []}}
        self._has_begun = True
        if isinstance(item, lb.Chunk):
            for delta in block_deltas(item):
                yield from self._add(delta)
        else:
            yield from self._close(item)
            final = self._summary(item)
            yield final["status"], {"response": final}

    def whole(self, results: list[lb.Result]) -> Json:
        [result] = results
        parts = [BlockDelta(("reasoning",), result.reasoning), BlockDelta(("text",), result.text)]
        for call in result.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            parts.append(BlockDelta(("call", call.id, call.name), arguments))
        for part in parts:
            if part.text:
                list(self._add(part))
        list(self._close(result))
        return self._summary(result)

    def _summary(self, result: lb.Result) -> Json:
        usage, cut = result.usage, result.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
            **timings(result),
        }
