"""/v1/completions, with the prompt's own log-probabilities and filling in the middle."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import llamabind as lb
from llamabind.engine.request import Request
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import openai_options
from llamabind.server import openai_choices
from llamabind.server.call import Answer, Call

_SHARED = (
    16  # tokens or characters at the start, for which a prompt waits to reuse another's scores
)


class _Echo(NamedTuple):
    """A prompt as its answer repeats it. Its first token has no log-probability."""

    text: str
    first: str = ""
    logprobs: tuple[lb.Logprob, ...] = ()


async def completions(call: Call) -> Answer:
    fields = call.fields
    options = await call.convert(lambda: openai_options.of_completion(fields))
    options["parse_special"] = fields.take("parse_special", bool, call.parse_special)
    if "max_tokens" not in options:
        options["max_tokens"] = await call.unless_default("max_tokens", 16)
    prompt = fields.take("prompt", str | list, REQUIRED)
    is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts, n = prompt if is_many else [prompt], openai_choices.count(call)
    echoes, suffix = fields.take("echo", bool), fields.take("suffix", str)
    if suffix:
        if echoes or len(prompts) > 1 or not isinstance(prompts[0], str):
            raise fields.refuse("suffix", "needs one prompt of text, and no echo")
        prompts = [await _around_the_middle(call, prompts[0], suffix, options["parse_special"])]
    requests = await call.check("generate", prompts, options, n)
    echoed = await _echoes(call, requests[::n]) if echoes else []
    has_logprobs = requests[0].options.logprobs is not None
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

    size = sum(len(echo.text) + 128 * len(echo.logprobs) for echo in echoed)
    return await openai_choices.answer(call, requests, n, render, n * size)


def _top_by_text(entry: lb.Logprob) -> dict[str, float]:
    # Parts of characters can read alike, and then the likeliest counts.
    return {top.text: top.logprob for top in reversed(entry.top)}


async def _around_the_middle(call: Call, prefix: str, suffix: str, special: bool) -> list[int]:
    marks = (await call.dispatcher()).facts.infill
    if not marks:
        raise call.fields.refuse("suffix", "needs a model with tokens for filling in the middle")
    start = await call.tokenize("", True, False)
    before, after = [await call.tokenize(text, False, special) for text in (prefix, suffix)]
    return [*start[:1], marks[0], *before, marks[1], *after, marks[2]]


async def _echoes(call: Call, requests: list[Request]) -> list[_Echo]:
    dispatcher = await call.dispatcher()

    async def text_of(prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        return await call.compute(lambda: dispatcher.detokenize(prompt))

    echoes = [_Echo(await text_of(request.prompt)) for request in requests]
    if requests[0].options.logprobs is None:
        return echoes
    # The answers to one question share it. So one of them goes first, and the rest reuse its scores.
    leaders = {tuple(r.prompt[:_SHARED]): i for i, r in reversed(list(enumerate(requests)))}
    ahead = sorted(leaders.values())
    for wave in (ahead, [i for i in range(len(requests)) if i not in ahead]):
        scoring = await call.start([replace(requests[i], kind="score", parse=None) for i in wave])
        for index, generation in zip(wave, scoring, strict=True):
            result = await generation
            first = await text_of(list(result.tokens[:1]))
            echoes[index] = echoes[index]._replace(first=first, logprobs=result.logprobs)
    return echoes
