"""The routes that generate. `protocols` reads their requests and writes their answers."""

import asyncio
import contextvars
import sys
import time
from collections.abc import AsyncIterator, Mapping

import llamabind as lb
from llamabind import protocols
from llamabind.protocols.engine_call import Echo, EngineCall, ResponseInfo, Writer
from llamabind.protocols.problems import Problem
from llamabind.server.routes.call import GENERATORS, Answer, Call

MAX_COPIED_BYTES = 256 << 20  # the engine keeps a copy of the request for each answer
# Prompts that share this many leading tokens or characters are scored in turn, to reuse the prefix.
_SHARED = 16
Engine = lb.Engine | lb.IsolatedEngine


async def answer(call: Call) -> Answer:
    engine_call, llm = await _read(call)
    if engine_call.n > 1 and engine_call.n * call.size > MAX_COPIED_BYTES:
        message = (
            f"The body's size times n is over the limit of {MAX_COPIED_BYTES:,} bytes. Lower n."
        )
        raise Problem(413, message, "request_too_large")
    echoes = await _echoes(call, engine_call, llm) if engine_call.echo else []
    generations = await _start(call, engine_call, llm)
    writer = engine_call.writer(
        ResponseInfo(call.id, call.name, int(time.time()), call.numbers, echoes)
    )
    if engine_call.stream:
        call.release_when_generated()
        return _events(writer, generations)
    results = [await generation for generation in generations]
    echoed = engine_call.n * sum(len(echo.text) + 128 * len(echo.logprobs) for echo in echoes)
    return await call.encode(echoed + sum(map(_size, results)), writer.whole(results))


async def count_tokens(call: Call) -> Answer:
    engine_call, llm = await _read(call)
    tokens = await call.compute(
        lambda: llm.chat_tokens(engine_call.prompts[0], **engine_call.options)
    )
    return {"input_tokens": len(tokens)}


async def _read(call: Call) -> tuple[EngineCall, Engine]:
    engine_call = await call.convert(lambda: protocols.read(call.route, call.body))
    call.unapplied.add(engine_call.not_applied)  # a strict server refuses before it loads the model
    llm = await call.model(*GENERATORS)
    await call.run("plain", lambda: engine_call.fit(llm))
    call.unapplied.add(engine_call.not_applied)
    if engine_call.method == "generate" and call.parse_special:
        engine_call.options.setdefault("parse_special", True)
    if call.scope is not True:  # schedule keys fairly, even if the request turns the cache off
        engine_call.options["caller"] = call.scope
    # The key's cache namespace overrides the engine's default, unless the cache is turned off.
    if call.scope is not True and False not in (
        engine_call.options.get("cache"),
        llm.defaults.get("cache"),
    ):
        engine_call.options["cache"] = call.scope
    return engine_call, llm


async def _start(call: Call, engine_call: EngineCall, llm: Engine) -> list[lb.Generation]:
    # Even a small constraint can be slow to compile, so these requests have their own threads.
    is_constrained = any(map(engine_call.options.get, ("schema", "tools", "grammar", "regex")))
    context, is_counted = _traced(call.headers), engine_call.method != "prompt_logprobs"
    return await call.run(
        "constrained" if is_constrained else "plain",
        lambda: context.run(call.adopt, engine_call.start(llm), is_counted),
    )


def _traced(headers: Mapping[str, str]) -> contextvars.Context:
    """Return a context whose parent span is the server's current one, or else the client's `traceparent`."""
    context = contextvars.copy_context()
    if "opentelemetry.trace" in sys.modules:  # otherwise no engine can have a tracer
        from opentelemetry import context as spans
        from opentelemetry import propagate, trace

        if not trace.get_current_span().get_span_context().is_valid:
            context.run(spans.attach, propagate.extract(headers))
    return context


async def _echoes(call: Call, engine_call: EngineCall, llm: Engine) -> list[Echo]:
    async def text_of(prompt: str | list[int]) -> str:
        return (
            prompt
            if isinstance(prompt, str)
            else await call.compute(lambda: llm.detokenize(prompt))
        )

    prompts = engine_call.prompts
    echoes = [Echo(await text_of(prompt)) for prompt in prompts]
    if "logprobs" not in engine_call.options:
        return echoes
    # The choices of one question share a prefix. Score one first, so that the rest reuse its logprobs.
    leaders = {tuple(p[:_SHARED]): i for i, p in reversed(list(enumerate(prompts)))}
    ahead = sorted(leaders.values())
    for wave in filter(None, (ahead, [i for i in range(len(prompts)) if i not in ahead])):
        scoring = EngineCall(
            "prompt_logprobs", [prompts[i] for i in wave], engine_call.options, engine_call.writer
        )
        for index, generation in zip(wave, await _start(call, scoring, llm), strict=True):
            result = await generation
            first = await text_of(list(result.tokens[:1]))
            echoes[index] = Echo(
                echoes[index].text, first, result.logprobs, result.usage.cached_tokens
            )
    return echoes


async def _events(writer: Writer, generations: list[lb.Generation]) -> AsyncIterator[str]:
    async for index, item in _merged(generations):
        yield "".join(writer.events(index, item, generations[index].usage))


async def _merged(
    generations: list[lb.Generation],
) -> AsyncIterator[tuple[int, lb.Chunk | lb.Result]]:
    """Yield each generation's chunks and then its result, with its index, in order of arrival."""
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
    """Estimate the size of a result's JSON, in bytes."""
    logprobs = len(result.logprobs) * (1 + len(result.logprobs[0].top)) if result.logprobs else 0
    return 4 * len(result.tokens) + 64 * logprobs
