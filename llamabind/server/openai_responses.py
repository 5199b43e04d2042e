"""/v1/responses. It keeps no state, so a client sends the whole conversation each time."""

import itertools
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import llamabind as lb
from llamabind.server import openai_options
from llamabind.server.bodies import event
from llamabind.server.call import Answer, Call
from llamabind.server.fields import REQUIRED, Fields
from llamabind.server.streams import Addition, additions, timings

Json = dict[str, Any]


def _request(fields: Fields) -> tuple[list[Json], Json, Json]:
    """The messages, the engine's options, and what the response repeats of the request."""
    options = openai_options.sampling(fields) | fields.same("parallel_tool_calls")
    text, reasoning = fields.inner("text"), fields.inner("reasoning")
    options["max_tokens"] = fields.take("max_output_tokens", int)
    options["schema"] = openai_options.schema(text.inner("format"), nested=False)
    options["thinking"] = openai_options.thinking(reasoning, "effort")
    options["overflow"] = (
        "drop_oldest" if fields.one_of("truncation", "disabled", "auto") == "auto" else "error"
    )
    tools, choice = fields.take("tools", list, []), fields.take("tool_choice", str | dict, "auto")
    options["tools"] = [
        tool.one_of("type", "function") and openai_options.tool(tool)
        for tool in fields.each("tools", tools)
    ]
    options["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
    instructions = fields.take("instructions", str)
    messages = _messages(fields)
    if instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    fields.one_of("include", [], ["reasoning.encrypted_content"])
    fields.one_of("background", False)
    text.one_of("verbosity", "medium")
    text.done()
    reasoning.done("summary")  # the reasoning comes whole
    fields.done(*openai_options.HARMLESS, "stream_options")
    # Only keys whose size the engine checks are repeated.
    repeated = {
        "tools": [
            _only(tool, "type", "name", "description", "parameters", "strict") for tool in tools
        ],
        "tool_choice": {"type": "function"} | _only(choice, "name")
        if isinstance(choice, dict)
        else choice,
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
    }
    return messages, options, repeated


def _only(value: Json, *keys: str) -> Json:
    return {key: value[key] for key in keys if key in value}


async def responses(call: Call) -> Answer:
    stream = call.fields.take("stream", bool)
    messages, options, repeated = await call.convert(lambda: _request(call.fields))
    generation = await call.chat(messages, options)
    head = {
        "id": f"resp_{call.id}",
        "object": "response",
        "created_at": call.created,
        "model": call.name,
        **repeated,
    }
    output = _Output(call.id)

    async def events() -> AsyncIterator[str]:
        numbers = itertools.count()

        def numbered(kind: str, body: Json) -> str:
            return event(
                {"type": f"response.{kind}", "sequence_number": next(numbers), **body},
                f"response.{kind}",
            )

        chunk = await anext(generation, None)
        for kind in ("created", "in_progress"):
            yield numbered(kind, {"response": head | {"status": "in_progress", "output": []}})
        while chunk:
            yield "".join(
                numbered(*pair) for addition in additions(chunk) for pair in output.add(addition)
            )
            chunk = await anext(generation, None)
        result = await generation
        yield "".join(numbered(*pair) for pair in output.close(result))
        final = head | output.summary(result)
        yield numbered(str(final["status"]), {"response": final})

    if stream:
        return events()
    result = await generation
    whole = [Addition(("reasoning",), result.reasoning), Addition(("text",), result.text)]
    whole += [
        Addition(("call", c.id, c.name), json.dumps(c.arguments, ensure_ascii=False))
        for c in result.tool_calls
    ]
    for _ in itertools.chain(
        *(output.add(addition) for addition in whole if addition.text), output.close(result)
    ):
        pass
    return head | output.summary(result)


def _messages(fields: Fields) -> list[Json]:
    given = fields.take("input", str | list, REQUIRED)
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Json] = []

    def assistant() -> Json:
        """One turn can be several items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for item in fields.each("input", given):
        kind = item.one_of("type", "message", "function_call", "function_call_output", "reasoning")
        if kind == "function_call":
            entry = {
                "id": item.take("call_id", str, REQUIRED),
                "function": item.same("name", "arguments"),
            }
            assistant().setdefault("tool_calls", []).append(entry)
        elif kind == "function_call_output":
            messages.append(
                {
                    "role": "tool",
                    "tool_call_id": item.take("call_id", str, REQUIRED),
                    "content": _parts(item, "output"),
                }
            )
        elif kind == "reasoning":
            assistant()["reasoning_content"] = "".join(
                part.get("text", "") for part in _parts(item, "content")
            )
        elif (role := item.take("role", str, REQUIRED)) == "assistant":
            assistant()["content"] += _parts(item, "content")
        else:
            messages.append({"role": role, "content": _parts(item, "content")})
        item.done("id", "status", "summary", "encrypted_content", "parsed_arguments", "phase")
    return [message | {"content": message["content"] or ""} for message in messages]


def _parts(item: Fields, key: str) -> list[Json]:
    content = item.take(key, str | list, [])
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [
        {"type": "image_url", "image_url": part.take("image_url", str, REQUIRED)}
        if part.one_of("type", "input_text", "output_text", "reasoning_text", "input_image")
        == "input_image"
        else {"type": "text", "text": part.take("text", str, REQUIRED)}
        for part in item.each(key, content)
    ]


class _Output:
    """The output items, and the events that build them."""

    def __init__(self, call_id: str) -> None:
        self._call_id = call_id
        self._items: list[Json] = []
        self._block: tuple[str, ...] = ()
        self._texts: list[str] = []

    @property
    def _stem(self) -> str:
        return {
            "reasoning": "reasoning_text",
            "text": "output_text",
            "call": "function_call_arguments",
        }[self._block[0]]

    @property
    def _place(self) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return place if self._block[0] == "call" else place | {"content_index": 0, "logprobs": []}

    def _part(self, text: str) -> Json:
        return {"type": self._stem, "text": text, "annotations": []}

    def add(self, addition: Addition) -> Iterator[tuple[str, Json]]:
        if addition.block != self._block:
            yield from self.close(None)
            self._block, self._texts, (kind, *call) = addition.block, [], addition.block
            item: Json = {"id": f"item_{self._call_id}_{len(self._items)}", "status": "in_progress"}
            if call:
                item |= {
                    "type": "function_call",
                    "call_id": call[0],
                    "name": call[1],
                    "arguments": "",
                }
            else:
                item |= (
                    {"type": "message", "role": "assistant"}
                    if kind == "text"
                    else {"type": kind, "summary": []}
                )
                item["content"] = []
            self._items.append(item)
            yield "output_item.added", {"output_index": len(self._items) - 1, "item": item}
            if not call:
                yield "content_part.added", self._place | {"part": self._part("")}
        self._texts.append(addition.text)
        yield f"{self._stem}.delta", self._place | {"delta": addition.text}

    def close(self, result: lb.Result | None) -> Iterator[tuple[str, Json]]:
        if not self._block:
            return
        item, text = self._items[-1], "".join(self._texts)
        item["status"] = (
            "incomplete" if result and result.finish_reason == "length" else "completed"
        )
        if self._block[0] == "call":
            item["arguments"] = text
            yield f"{self._stem}.done", self._place | {"arguments": text, "name": item["name"]}
        else:
            item["content"] = [self._part(text)]
            yield f"{self._stem}.done", self._place | {"text": text}
            yield "content_part.done", self._place | {"part": self._part(text)}
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def summary(self, result: lb.Result) -> Json:
        usage, cut = result.usage, result.finish_reason == "length"
        return {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
            **timings(result),
        }
