"""/v1/chat/completions and /v1/completions."""

import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import llamabind as lb
from llamabind import checks
from llamabind.server import openai_options
from llamabind.server.bodies import event
from llamabind.server.call import MAX_GENERATIONS, Answer, Call, Method
from llamabind.server.fields import REQUIRED, Fields
from llamabind.server.streams import merged, timings

Render = Callable[[int, lb.Chunk | lb.Result, bool], dict[str, Any]]


def _chat_request(fields: Fields) -> tuple[list[Any], dict[str, Any]]:
    options = openai_options.sampling(fields) | fields.same("tool_choice", "parallel_tool_calls")
    options["max_tokens"] = fields.take(
        "max_completion_tokens", int, fields.take("max_tokens", int)
    )
    options["schema"] = openai_options.schema(fields.inner("response_format"), nested=True)
    options["thinking"] = openai_options.thinking(fields, "reasoning_effort")
    options["template_args"] = fields.take("chat_template_kwargs", dict)
    options["logprobs"] = (
        fields.take("top_logprobs", int, 0) if fields.take("logprobs", bool) else None
    )
    options["tools"] = []
    for tool in fields.each("tools", fields.take("tools", list, [])):
        tool.one_of("type", "function")
        options["tools"].append(openai_options.tool(tool.inner("function")))
    fields.one_of("modalities", ["text"])
    fields.one_of("top_logprobs", 0)
    messages = fields.take("messages", list, REQUIRED)
    for message in messages:
        if isinstance(message, dict):
            message.pop("parsed", None)  # the client's own copy of the content
    return messages, options


async def chat(call: Call) -> Answer:
    messages, options = await call.convert(lambda: _chat_request(call.fields))
    started: dict[int, set[int]] = {}

    def render(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        logprobs = (
            {"content": [functools.partial(_logprob, entry) for entry in item.logprobs]}
            if options["logprobs"] is not None
            else None
        )
        if isinstance(item, lb.Result):
            if not streaming:
                message = item.message | {"content": item.text or (None if item.tool_calls else "")}
                return {"message": message, "logprobs": logprobs}
            item, logprobs = lb.Chunk(), None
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

    return await _complete(call, "chat", [messages], options, render)


async def completions(call: Call) -> Answer:
    fields = call.fields
    options = await call.convert(lambda: openai_options.sampling(fields))
    options |= fields.same("logprobs", "parse_special")
    options["max_tokens"] = fields.take("max_tokens", int, 16)
    options["schema"] = openai_options.schema(fields.inner("response_format"), nested=True)
    for key, neutral in (("echo", False), ("best_of", 1), ("suffix", "")):
        fields.one_of(key, neutral)
    prompt = fields.take("prompt", str | list, REQUIRED)
    prompts = (
        prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        else [prompt]
    )
    offsets: dict[int, int] = {}

    def render(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        item = lb.Chunk() if streaming and isinstance(item, lb.Result) else item
        if "logprobs" not in options:
            return {"text": item.text, "logprobs": None}
        columns: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for entry in item.logprobs:
            row = (
                entry.text,
                entry.logprob,
                functools.partial(_top_by_text, entry),
                offsets.get(index, 0),
            )
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            offsets[index] = row[3] + len(entry.text)
        return {"text": item.text, "logprobs": columns}

    return await _complete(call, "generate", prompts, options, render)


def _top_by_text(entry: lb.Logprob) -> dict[str, float]:
    return {top.text: top.logprob for top in entry.top}


def _logprob(entry: lb.Logprob, outer: bool = True) -> dict[str, Any]:
    described = {
        "token": entry.text,
        "logprob": max(entry.logprob, -9999),
        "bytes": list(entry.piece),
    }
    return described | (
        {"top_logprobs": [_logprob(top, False) for top in entry.top]} if outer else {}
    )


async def _complete(
    call: Call, method: Method, prompts: list[Any], options: dict[str, Any], render: Render
) -> Answer:
    fields = call.fields
    n = checks.integer("n", fields.take("n", int, 1), 1, MAX_GENERATIONS)
    stream, stream_options = fields.take("stream", bool), fields.inner("stream_options")
    with_usage = stream_options.take("include_usage", bool)
    stream_options.done("include_obfuscation")
    fields.done(*openai_options.HARMLESS)
    generations = await call.start(method, prompts, options, n)

    kind = "text_completion"
    if method == "chat":
        kind = "chat.completion.chunk" if stream else "chat.completion"
    prefix = "chatcmpl" if method == "chat" else "cmpl"
    head = {
        "id": f"{prefix}-{call.id}",
        "object": kind,
        "created": call.created,
        "model": call.name,
    }

    def choice(index: int, item: lb.Chunk | lb.Result) -> dict[str, Any]:
        reason = item.finish_reason if isinstance(item, lb.Result) else None
        return {"index": index, **render(index, item, bool(stream)), "finish_reason": reason}

    async def events() -> AsyncIterator[str]:
        unnamed = set(range(len(generations))) if method == "chat" else set()
        async for index, item in merged(generations):
            if index in unnamed:  # on its own: clients count a first chunk's logprobs twice
                unnamed.remove(index)
                first = {
                    "index": index,
                    "delta": {"role": "assistant", "content": ""},
                    "finish_reason": None,
                }
                yield event(head | {"choices": [first]})
            extra = timings(item) if isinstance(item, lb.Result) else {}
            yield event(head | {"choices": [choice(index, item)]} | extra)
        if with_usage:
            yield event(head | {"choices": [], "usage": _usage([await g for g in generations], n)})
        yield "data: [DONE]\n\n"

    if stream:
        return events()
    results = [await generation for generation in generations]
    choices = [functools.partial(choice, *pair) for pair in enumerate(results)]
    answer = head | {"choices": choices, "usage": _usage(results, n)}
    answer |= timings(max(results, key=lambda result: result.timings.total))
    return await call.encode(sum(map(_size, results)), answer)


def _size(result: lb.Result) -> int:
    """Roughly how many bytes of JSON it makes."""
    logprobs = len(result.logprobs) * (1 + len(result.logprobs[0].top)) if result.logprobs else 0
    return 4 * len(result.tokens) + 64 * logprobs


def _usage(results: Sequence[lb.Result], n: int) -> dict[str, Any]:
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
