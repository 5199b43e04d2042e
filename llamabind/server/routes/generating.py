"""The routes that generate. `protocols` reads their requests and writes their answers."""

import asyncio
import contextvars
import sys
import time
from collections.abc import AsyncIterator, Mapping

import llamabind as lb
from llamabind import protocols
from llamabind.protocols.engine_call import Echo, EngineCall, Head, Writer
from llamabind.protocols.problems import Problem
from llamabind.server.routes.call import GENERATORS, Answer, Call

MAX_COPIED_BYTES = 256 << 20  # the engine keeps a copy of the request for each answer
_SHARED = (
    16  # tokens or characters at the start, for which a prompt waits to reuse another's scores
)
Engine = lb.Engine | lb.IsolatedEngine


async def answer(call: Call) -> Answer:
    asked, llm = await _read(call)
    if asked.n > 1 and asked.n * call.size > MAX_COPIED_BYTES:
        message = f"The body's size times n is over the limit of {MAX_COPIED_BYTES:,} bytes."
        raise Problem(413, message, "request_too_large")
    echoes = await _echoes(call, asked, llm) if asked.echo else []
    generations = await _start(call, asked, llm)
    writer = asked.writer(Head(call.id, call.name, int(time.time()), call.numbers, echoes))
    if asked.stream:
        call.release_when_written()
        return _events(writer, generations)
    results = [await generation for generation in generations]
    echoed = asked.n * sum(len(echo.text) + 128 * len(echo.logprobs) for echo in echoes)
    return await call.encode(echoed + sum(map(_size, results)), writer.whole(results))


async def count_tokens(call: Call) -> Answer:
    asked, llm = await _read(call)
    tokens = await call.compute(lambda: llm.chat_tokens(asked.prompts[0], **asked.options))
    return {"input_tokens": len(tokens)}


async def _read(call: Call) -> tuple[EngineCall, Engine]:
    asked = await call.convert(lambda: protocols.read(call.route, call.body))
    call.unapplied.add(asked.not_applied)  # a strict server refuses before it loads the model
    llm = await call.model(*GENERATORS)
    await call.run("plain", lambda: asked.fit(llm))
    call.unapplied.add(asked.not_applied)
    if asked.method == "generate" and call.parse_special:
        asked.options.setdefault("parse_special", True)
    if call.scope is not True:  # keys take turns, whatever a request says about the cache
        asked.options["caller"] = call.scope
    # A key's own scope comes before the operator's, unless the cache is turned off.
    if call.scope is not True and False not in (
        asked.options.get("cache"),
        llm.defaults.get("cache"),
    ):
        asked.options["cache"] = call.scope
    return asked, llm


async def _start(call: Call, asked: EngineCall, llm: Engine) -> list[lb.Generation]:
    # Checking these can be slow however few bytes they take, so they have threads of their own.
    is_constrained = any(map(asked.options.get, ("schema", "tools", "grammar", "regex")))
    context, is_counted = _traced(call.headers), asked.method != "prompt_logprobs"
    return await call.run(
        "constrained" if is_constrained else "plain",
        lambda: context.run(call.adopt, asked.start(llm), is_counted),
    )


def _traced(headers: Mapping[str, str]) -> contextvars.Context:
    """A context in which a new span continues the server's own, or else the client's."""
    context = contextvars.copy_context()
    if "opentelemetry.trace" in sys.modules:  # or no engine has a tracer
        from opentelemetry import context as spans
        from opentelemetry import propagate, trace

        if not trace.get_current_span().get_span_context().is_valid:
            context.run(spans.attach, propagate.extract(headers))
    return context


async def _echoes(call: Call, asked: EngineCall, llm: Engine) -> list[Echo]:
    async def text_of(prompt: str | list[int]) -> str:
        return (
            prompt
            if isinstance(prompt, str)
            else await call.compute(lambda: llm.detokenize(prompt))
        )

    prompts = asked.prompts
    echoes = [Echo(await text_of(prompt)) for prompt in prompts]
    if "logprobs" not in asked.options:
        return echoes
    # The answers to one question share it. So one of them goes first, and the rest reuse its scores.
    leaders = {tuple(p[:_SHARED]): i for i, p in reversed(list(enumerate(prompts)))}
    ahead = sorted(leaders.values())
    for wave in filter(None, (ahead, [i for i in range(len(prompts)) if i not in ahead])):
        scoring = EngineCall(
            "prompt_logprobs", [prompts[i] for i in wave], asked.options, asked.writer
        )
        for index, generation in zip(wave, await _start(call, scoring, llm), strict=True):
            result = await generation
            first = await text_of(list(result.tokens[:1]))
            echoes[index] = echoes[index]._replace(first=first, logprobs=result.logprobs)
    return echoes


async def _events(writer: Writer, generations: list[lb.Generation]) -> AsyncIterator[str]:
    async for index, item in _merged(generations):
        yield "".join(writer.events(index, item, generations[index].usage))


async def _merged(
    generations: list[lb.Generation],
) -> AsyncIterator[tuple[int, lb.Chunk | lb.Result]]:
    """Each generation's chunks and then its result, with its index, as they come."""
    if len(generations) == 1:
        async for chunk in generations[0]:
            yield 0, chunk
        yield 0, await generations[0]
        return
    reading = {asyncio.ensure_future(anext(g, None)): i for i, g in enumerate(generations)}
    try:
        while reading:
            for task in (await asyncio.wait(reading, return_when=asyncio.FIRST_COMPLETED))[0]:
                index, more = reading.pop(task), task.result()
                yield index, more or await generations[index]
                if more:
                    reading[asyncio.ensure_future(anext(generations[index], None))] = index
    finally:
        for task in reading:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


def _size(result: lb.Result) -> int:
    """Roughly how many bytes of JSON it makes."""
    logprobs = len(result.logprobs) * (1 + len(result.logprobs[0].top)) if result.logprobs else 0
    return 4 * len(result.tokens) + 64 * logprobs
