"""Writes the responses of /api/chat and /api/generate, as one body or as lines of JSON."""

import functools
import json
import struct
from collections.abc import Iterator
from datetime import datetime, timezone

import llamabind as lb
from llamabind.protocols.answers import dumps, logprob
from llamabind.protocols.engine_call import Json, ResponseInfo

CONTEXT_VERSION = 1


def line(is_chat: bool, model: str, item: lb.Chunk | lb.Result | None = None) -> Json:
    """The fields common to a whole response and to each line of a stream."""
    item = item or lb.Chunk()
    body: Json = {"role": "assistant", "content": item.text} if is_chat else {"response": item.text}
    if item.reasoning:
        body["thinking"] = item.reasoning
    body = {"message": body} if is_chat else body
    if item.logprobs:
        body["logprobs"] = [functools.partial(logprob, entry) for entry in item.logprobs]
    now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    return {"model": model, "created_at": now, **body, "done": False}


class LineWriter:
    """One answer. With a `history`, it ends with a `context` that the next request can continue from."""

    def __init__(self, is_chat: bool, history: list[Json] | None, head: ResponseInfo) -> None:
        self._line, self._history = functools.partial(line, is_chat, head.model), history

    def whole(self, results: list[lb.Result]) -> Json:
        [result] = results
        return _with_calls(self._line(result), result) | self._ending(result)

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[str]:
        if isinstance(item, lb.Result):
            if item.tool_calls:  # arguments are an object here, so a call is only sent whole
                yield f"{dumps(_with_calls(self._line(), item))}\n"
            yield f"{dumps(self._line() | self._ending(item))}\n"
        elif item.text or item.reasoning or item.logprobs:
            yield f"{dumps(self._line(item))}\n"

    def _ending(self, result: lb.Result) -> Json:
        usage, timings = result.usage, result.timings
        seconds = {"total": timings.total, "load": timings.queued}
        seconds |= {"prompt_eval": timings.prompt, "eval": timings.generation}
        return {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "eval_count": usage.completion_tokens,
            # Never 0, since clients divide by them.
            **{f"{name}_duration": max(1, round(s * 1e9)) for name, s in seconds.items()},
            **({"context": lambda: _context(self._history or [], result)} if self._history else {}),
        }


def _with_calls(answer: Json, result: lb.Result) -> Json:
    for index, call in enumerate(result.tool_calls):
        function = {"index": index, "name": call.name, "arguments": call.arguments}
        answer["message"].setdefault("tool_calls", []).append({"id": call.id, "function": function})
    return answer


def _context(history: list[Json], result: lb.Result) -> list[int]:
    """Pack roles and texts at four bytes to a number, since token ids could not be templated again."""
    messages = [*history, result.message]
    if not all(isinstance(message["content"], str) for message in messages):
        return [0]  # which is refused, since the next turn would not see the images
    data = "\n".join(f"{m['role']} {json.dumps(m['content'])}" for m in messages).encode()
    count = (len(data) + 3) // 4
    return [CONTEXT_VERSION, *struct.unpack(f"<{count}i", data.ljust(4 * count))]
