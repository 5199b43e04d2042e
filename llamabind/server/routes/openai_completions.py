"""/v1/completions, with the prompt's own log-probabilities and filling in the middle."""

from dataclasses import replace
from typing import Any

from llamabind.engine.requests.request import Request
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import choices_output, openai_options
from llamabind.server.routes import openai_choices
from llamabind.server.routes.call import Answer, Call

_SHARED = (
    16  # tokens or characters at the start, for which a prompt waits to reuse another's scores
)


async def completions(call: Call) -> Answer:
    fields = call.fields
    options = await call.convert(lambda: openai_options.of_completion(fields))
    options["parse_special"] = fields.take("parse_special", bool, call.parse_special or None)
    if "max_tokens" not in options:
        options["max_tokens"] = await call.unless_default("max_tokens", 16)
    prompt = fields.take("prompt", str | list, REQUIRED)
    is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts, n = prompt if is_many else [prompt], openai_choices.count(call)
    echoes, suffix = fields.take("echo", bool), fields.take("suffix", str)
    if suffix:
        if echoes or len(prompts) > 1 or not isinstance(prompts[0], str):
            raise fields.refuse("suffix", "needs one prompt of text, and no echo")
        if not (await call.dispatcher()).facts.infill:
            raise fields.refuse("suffix", "needs a model with tokens for filling in the middle")
        options["suffix"] = suffix
    requests = await call.check("generate", prompts, options, n)
    echoed = await _echoes(call, requests[::n]) if echoes else []
    render = choices_output.for_completions(n, requests[0].options.logprobs is not None, echoed)
    size = sum(len(echo.text) + 128 * len(echo.logprobs) for echo in echoed)
    return await openai_choices.answer(call, requests, n, render, n * size)


async def _echoes(call: Call, requests: list[Request]) -> list[choices_output.Echo]:
    dispatcher = await call.dispatcher()

    async def text_of(prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        return await call.compute(lambda: dispatcher.detokenize(prompt))

    echoes = [choices_output.Echo(await text_of(request.prompt)) for request in requests]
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
