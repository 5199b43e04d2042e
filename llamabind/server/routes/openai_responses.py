"""/v1/responses. It keeps no state, so a client sends the whole conversation each time."""

from collections.abc import AsyncIterator
from typing import Any

from llamabind.protocols.answers import additions
from llamabind.protocols.openai import openai_options, responses_input
from llamabind.protocols.openai.responses_output import Output
from llamabind.server.routes.bodies import event
from llamabind.server.routes.call import Answer, Call

Json = dict[str, Any]


async def responses(call: Call) -> Answer:
    stream = call.fields.take("stream", bool)
    messages, options, tools, repeated = await call.convert(
        lambda: responses_input.read(call.fields)
    )
    if openai_options.asks_for_effort(options):
        await call.note_reasoning("reasoning.effort")
    generation = await call.chat(messages, options)
    output = Output(call.id, tools, {"created_at": call.created, "model": call.name, **repeated})

    def numbered(kind: str, body: Json) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(call.numbers), **body}, name)

    async def events() -> AsyncIterator[str]:
        chunk = await anext(generation, None)
        for pair in output.begin():
            yield numbered(*pair)
        while chunk:
            yield "".join(
                numbered(*pair) for addition in additions(chunk) for pair in output.add(addition)
            )
            chunk = await anext(generation, None)
        result = await generation
        yield "".join(numbered(*pair) for pair in output.close(result))
        final = output.summary(result)
        yield numbered(final["status"], {"response": final})

    return events() if stream else output.whole(await generation)
