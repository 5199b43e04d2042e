"""/v1/chat/completions."""

from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import choices_output, openai_options
from llamabind.server.routes import openai_choices
from llamabind.server.routes.call import Answer, Call


async def chat(call: Call) -> Answer:
    messages = call.fields.take("messages", list, REQUIRED)
    has_functions = call.fields.has("functions")
    options = await call.convert(lambda: openai_options.of_chat(call.fields))
    n = openai_choices.count(call)
    if openai_options.asks_for_effort(options):
        await call.note_reasoning("reasoning_effort")
    if options["thinking"]:
        await call.note_reasoning("thinking")
    if options["template_args"]:
        # Clients send one family's switches to every model.
        read = (await call.dispatcher()).facts.template_variables
        unread = [name for name in options["template_args"] if name not in read]
        call.unapplied.add(f"chat_template_kwargs.{name[:64]}" for name in unread[:20])
        for name in unread:
            del options["template_args"][name]
    render = choices_output.for_chat(n, options["logprobs"] is not None, has_functions)
    return await openai_choices.answer(
        call, await call.check("chat", [messages], options, n), n, render
    )
