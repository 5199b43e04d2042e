"""/v1/messages and its token count."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from llamabind.protocols.anthropic import messages_input
from llamabind.protocols.anthropic.messages_output import Output
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import openai_options
from llamabind.server.routes.bodies import event
from llamabind.server.routes.call import GENERATORS, Answer, Call

Json = dict[str, Any]


async def _request(call: Call) -> tuple[list[Json], Json]:
    conversation, options = await call.convert(lambda: messages_input.read(call.fields))
    wishes = ["thinking"] if options.get("thinking", False) is not False else []
    if openai_options.asks_for_effort(options):
        wishes.append("output_config.effort")
    await call.note_reasoning(*wishes)
    if "thinking" not in options:  # in this protocol it is off unless asked for
        options["thinking"] = await call.unless_default("thinking", False)
    return conversation, options


async def count_tokens(call: Call) -> Answer:
    conversation, options = await _request(call)
    engine = await call.model(*GENERATORS)
    tokens = await call.compute(lambda: engine.chat_tokens(conversation, **options))
    return {"input_tokens": len(tokens)}


async def messages(call: Call) -> Answer:
    stream, limit = call.fields.take("stream", bool), call.fields.take("max_tokens", int, REQUIRED)
    conversation, options = await _request(call)
    generation = await call.chat(conversation, options | {"max_tokens": limit})
    output = Output(call.id, call.name)

    def written(bodies: Iterable[Json]) -> str:
        return "".join(event(body, body["type"]) for body in bodies)

    async def events() -> AsyncIterator[str]:
        chunk = await anext(generation, None)
        yield written(output.begin(call.usage_so_far()))
        while chunk:
            yield written(output.add(chunk))
            chunk = await anext(generation, None)
        yield written(output.end(await generation))

    return events() if stream else output.whole(await generation)
