"""The choices and the usage of /v1/chat/completions and /v1/completions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llamabind as lb
from llamabind.protocols.openai.content_tokens import ContentTokens

# Given a choice's index, what it has gained or its whole result, and whether it is streamed.
Render = Callable[[int, lb.Chunk | lb.Result, bool], dict[str, Any]]


class Echo(NamedTuple):
    """A prompt as its answer repeats it. Its first token has no log-probability."""

    text: str
    first: str = ""
    logprobs: tuple[lb.Logprob, ...] = ()


def for_chat(n: int, has_logprobs: bool, has_functions: bool) -> Render:
    started: dict[int, set[int]] = {}
    contents = [ContentTokens() for _ in range(n)]

    def render(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        is_ending = streaming and isinstance(item, lb.Result)
        logprobs = None
        if has_logprobs and not is_ending:
            entries = contents[index].take(item)
            logprobs = {"content": [functools.partial(_logprob, entry) for entry in entries]}
        if isinstance(item, lb.Result):
            if not streaming:
                message = item.message | {"content": item.text or (None if item.tool_calls else "")}
                return {"message": message, "logprobs": logprobs}
            item = lb.Chunk()
        delta: dict[str, Any] = {}
        named = started.setdefault(index, set())
        delta |= {
            key: text
            for key, text in [("content", item.text), ("reasoning_content", item.reasoning)]
            if text
        }
        for part in item.tool_calls:
            entry: dict[str, Any] = {"index": part.index, "function": {"arguments": part.arguments}}
            if part.index not in named:
                named.add(part.index)
                entry |= {"id": part.id, "type": "function"}
                entry["function"]["name"] = part.name
            delta.setdefault("tool_calls", []).append(entry)
        return {"delta": delta, "logprobs": logprobs}

    def render_older(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        """Whoever sends `functions` looks for one `function_call`."""
        choice = render(index, item, streaming)
        message = choice["delta" if streaming else "message"]
        if calls := message.pop("tool_calls", None):
            message["function_call"] = calls[0]["function"]
        if isinstance(item, lb.Result) and item.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    return render_older if has_functions else render


def _logprob(entry: lb.Logprob, outer: bool = True) -> dict[str, Any]:
    described = {
        "token": entry.text,
        "logprob": max(entry.logprob, -9999),
        "bytes": list(entry.piece),
    }
    return described | (
        {"top_logprobs": [_logprob(top, False) for top in entry.top]} if outer else {}
    )


def for_completions(n: int, has_logprobs: bool, echoed: list[Echo]) -> Render:
    offsets: dict[int, int] = {}

    def render(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        item = lb.Chunk() if streaming and isinstance(item, lb.Result) else item
        echo = echoed[index // n] if echoed and index not in offsets else None
        text, offset = (echo.text if echo else "") + item.text, offsets.setdefault(index, 0)
        if not has_logprobs:
            return {"text": text, "logprobs": None}
        entries = [*(echo.logprobs if echo else ()), *item.logprobs]
        columns: dict[str, list[Any]] = {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [max(entry.logprob, -9999) for entry in entries],
            "top_logprobs": [functools.partial(_top_by_text, entry) for entry in entries],
        }
        if echo:
            for column, first in zip(columns.values(), (echo.first, None, None), strict=True):
                column.insert(0, first)
        columns["text_offset"] = []
        for token in columns["tokens"]:
            columns["text_offset"].append(offset)
            offset += len(token)
        offsets[index] = offset
        return {"text": text, "logprobs": columns}

    return render


def _top_by_text(entry: lb.Logprob) -> dict[str, float]:
    # Parts of characters can read alike, and then the likeliest counts.
    return {top.text: top.logprob for top in reversed(entry.top)}


def usage(results: Sequence[lb.Result], n: int) -> dict[str, Any]:
    """A prompt counts once, however many answers it has."""
    prompt = sum(result.usage.prompt_tokens for result in results[::n])
    completion = sum(result.usage.completion_tokens for result in results)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {
            "cached_tokens": sum(result.usage.cached_tokens for result in results[::n])
        },
        "completion_tokens_details": {
            "reasoning_tokens": sum(result.usage.reasoning_tokens for result in results)
        },
    }
