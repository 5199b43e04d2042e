"""/v1/chat/completions."""

import functools
from typing import Any

import llamabind as lb
from llamabind.protocols.fields import REQUIRED
from llamabind.protocols.openai import openai_options
from llamabind.protocols.openai.content_tokens import ContentTokens
from llamabind.server import openai_choices
from llamabind.server.call import Answer, Call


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
    started: dict[int, set[int]] = {}
    contents = [ContentTokens() for _ in range(n)]

    def render(index: int, item: lb.Chunk | lb.Result, streaming: bool) -> dict[str, Any]:
        is_ending = streaming and isinstance(item, lb.Result)
        logprobs = None
        if options["logprobs"] is not None and not is_ending:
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

    requests = await call.check("chat", [messages], options, n)
    return await openai_choices.answer(call, requests, n, render_older if has_functions else render)


def _logprob(entry: lb.Logprob, outer: bool = True) -> dict[str, Any]:
    described = {
        "token": entry.text,
        "logprob": max(entry.logprob, -9999),
        "bytes": list(entry.piece),
    }
    return described | (
        {"top_logprobs": [_logprob(top, False) for top in entry.top]} if outer else {}
    )
