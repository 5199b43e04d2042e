"""Writes the responses of /v1/chat/completions and /v1/completions, as one body or as events."""

import abc
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import llamabind as lb
from llamabind.protocols.answers import event, logprob, timings
from llamabind.protocols.engine_call import Echo, ResponseInfo
from llamabind.protocols.openai.content_tokens import ContentTokens

Json = dict[str, Any]


class _ChoicesWriter(abc.ABC):
    """A list of choices, `n` for each prompt."""

    _ID_PREFIX: str
    _OBJECTS: tuple[str, str]  # of a whole answer, and of an event

    def __init__(
        self, n: int, has_logprobs: bool, with_usage: bool, head: ResponseInfo, total: int
    ) -> None:
        self._n, self._total, self._head = n, total, head
        self._has_logprobs, self._with_usage = has_logprobs, with_usage
        self._results: dict[int, lb.Result] = {}

    @abc.abstractmethod
    def _content(self, index: int, item: lb.Chunk | lb.Result) -> Json:
        """Return a choice's delta for a chunk, or its whole content for a result."""

    def _choice(self, index: int, item: lb.Chunk | lb.Result, reason: str | None) -> Json:
        return {"index": index, "finish_reason": reason, **self._content(index, item)}

    def _answer(self, streaming: bool, *choices: Any) -> Json:
        return {
            "id": f"{self._ID_PREFIX}-{self._head.id}",
            "object": self._OBJECTS[streaming],
            "created": self._head.created,
            "model": self._head.model,
            "choices": choices,
        }

    def whole(self, results: list[lb.Result]) -> Json:
        choices = (
            functools.partial(self._choice, index, result, result.finish_reason)
            for index, result in enumerate(results)
        )
        slowest = max(results, key=lambda result: result.timings.total)
        return (
            self._answer(False, *choices)
            | _usage(results, self._n, self._head.echoes)
            | timings(slowest)
        )

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[str]:
        if isinstance(item, lb.Chunk):
            yield event(self._answer(True, self._choice(index, item, None)))
            return
        last = self._choice(index, lb.Chunk(), item.finish_reason)
        yield event(self._answer(True, last) | timings(item))
        self._results[index] = item
        if len(self._results) == self._total:
            if self._with_usage:
                results = [self._results[i] for i in range(self._total)]
                yield event(self._answer(True) | _usage(results, self._n, self._head.echoes))
            yield "data: [DONE]\n\n"


class ChatWriter(_ChoicesWriter):
    """A client that sends the older `functions` gets one `function_call` in place of `tool_calls`."""

    _ID_PREFIX, _OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(
        self, n: int, has_logprobs: bool, with_usage: bool, head: ResponseInfo, has_functions: bool
    ) -> None:
        super().__init__(n, has_logprobs, with_usage, head, n)
        self._has_functions = has_functions
        self._tokens = defaultdict[int, ContentTokens](ContentTokens)
        self._named_calls: list[set[int]] = []  # of each choice, once the stream has begun

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterator[str]:
        if not self._named_calls:
            # OpenAI's SDK needs the choices to open in order, and counts a first chunk's logprobs twice.
            self._named_calls = [set() for _ in range(self._n)]
            opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield from (event(self._answer(True, {"index": i, **opening})) for i in range(self._n))
        yield from super().events(index, item, usage)

    def _choice(self, index: int, item: lb.Chunk | lb.Result, reason: str | None) -> Json:
        is_older = self._has_functions and reason == "tool_calls"
        return super()._choice(index, item, "function_call" if is_older else reason)

    def _content(self, index: int, item: lb.Chunk | lb.Result) -> Json:
        message: Json
        if isinstance(item, lb.Result):
            content = item.text or (None if item.tool_calls else "")
            key, message = "message", item.message | {"content": content, "refusal": None}
        else:
            key, message = "delta", _delta(item, self._named_calls[index])
        if self._has_functions and (calls := message.pop("tool_calls", None)):
            message["function_call"] = calls[0]["function"]
        if not self._has_logprobs or item == lb.Chunk():
            return {key: message, "logprobs": None}
        entries = [functools.partial(logprob, entry) for entry in self._tokens[index].take(item)]
        return {key: message, "logprobs": {"content": entries, "refusal": None}}


def _delta(chunk: lb.Chunk, named: set[int]) -> Json:
    texts = {"content": chunk.text, "reasoning_content": chunk.reasoning}
    delta: Json = {key: text for key, text in texts.items() if text}
    for part in chunk.tool_calls:
        entry: Json = {"index": part.index, "function": {"arguments": part.arguments}}
        if part.index not in named:
            named.add(part.index)
            entry |= {"id": part.id, "type": "function"}
            entry["function"]["name"] = part.name
        delta.setdefault("tool_calls", []).append(entry)
    return delta


class CompletionWriter(_ChoicesWriter):
    """With `echo`, each choice begins with its prompt."""

    _ID_PREFIX, _OBJECTS = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, n: int, has_logprobs: bool, with_usage: bool, head: ResponseInfo, prompts: int
    ) -> None:
        super().__init__(n, has_logprobs, with_usage, head, n * prompts)
        self._offsets: dict[int, int] = {}

    def _content(self, index: int, item: lb.Chunk | lb.Result) -> Json:
        echoes = self._head.echoes
        echo = echoes[index // self._n] if echoes and index not in self._offsets else None
        text, offset = (echo.text if echo else "") + item.text, self._offsets.setdefault(index, 0)
        if not self._has_logprobs:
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
        self._offsets[index] = offset
        return {"text": text, "logprobs": columns}


def _top_by_text(entry: lb.Logprob) -> dict[str, float]:
    # Partial UTF-8 tokens can have the same text. Keep the most likely one.
    return {top.text: top.logprob for top in reversed(entry.top)}


def _usage(results: Sequence[lb.Result], n: int, echoes: Sequence[Echo]) -> Json:
    """A prompt counts once, however many answers it has."""
    prompt = sum(result.usage.prompt_tokens for result in results[::n])
    scored = [echo.cached_tokens for echo in echoes if echo.cached_tokens is not None]
    cached = sum(scored or (result.usage.cached_tokens for result in results[::n]))
    completion = sum(result.usage.completion_tokens for result in results)
    reasoning = sum(result.usage.reasoning_tokens for result in results)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    return {"usage": usage}
