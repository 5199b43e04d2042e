"""A request to /v1/responses, as messages and the engine's options."""

from typing import Any, NamedTuple

from llamabind.chat.prompt.provider_formats import as_text
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options

Json = dict[str, Any]
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
# A response has all of these, since typed clients need each key.
_UNSET: Json = dict.fromkeys(
    [
        "error",
        "incomplete_details",
        "usage",
        "completed_at",
        "previous_response_id",
        "max_tool_calls",
        "safety_identifier",
        "prompt_cache_key",
    ]
)
_UNSET |= {"store": False, "background": False, "service_tier": "default", "top_logprobs": 0}


class Declared(NamedTuple):
    """A tool as the client knows it. A custom one takes free text, which the model gives as `input`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Input(NamedTuple):
    """All that a handler needs of the request."""

    messages: list[Json]
    options: Json
    tools: dict[str, Declared]  # by the names that the model sees
    repeated: Json  # what the response says again of the request


def read(fields: Fields) -> Input:
    options = openai_options.sampling(fields) | fields.same("parallel_tool_calls")
    options |= openai_options.max_tokens(fields, "max_output_tokens")
    form = fields.inner("text").take("format", dict) or {"type": "text"}
    options |= openai_options.schema(Fields(form, "text.format"))
    options |= openai_options.effort(fields.inner("reasoning"), "effort")
    if (truncation := fields.one_of("truncation", "disabled", "auto")) == "auto":
        options["overflow"] = "drop_oldest"
    given, choice = fields.take("tools", list, []), fields.take("tool_choice", str | dict)
    listed = list(given)
    messages = _messages(fields, listed)
    if instructions := fields.take("instructions", str):
        messages.insert(0, {"role": "system", "content": instructions})
    declared: dict[str, Declared] = {}
    tools = [each for tool in fields.each("tools", listed) for each in _functions(tool, declared)]
    options = _offering(tools, choice, declared) | options
    repeated = _UNSET | {
        "instructions": instructions,
        "metadata": fields.take("metadata", dict, {}),
        "tools": list(map(_with_every_key, given)),
        "tool_choice": choice or "auto",
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
        "max_output_tokens": options.get("max_tokens"),
        "reasoning": {"effort": options.get("reasoning_effort"), "summary": None},
        "text": {"format": form},
        "truncation": truncation,
        **{key: options.get(key) for key in ("temperature", "top_p")},
        **{key: options.get(key, 0) for key in ("presence_penalty", "frequency_penalty")},
    }
    return Input(messages, options, declared, repeated)


def _with_every_key(tool: Json) -> Json:
    is_function = tool["type"] == "function"
    return dict.fromkeys(("description", "parameters", "strict") if is_function else ()) | tool


def _model_name(holder: Fields) -> str:
    """Namespaces may hold tools of the same name."""
    name, namespace = holder.take("name", str, ""), holder.take("namespace", str)
    return f"{namespace}__{name}" if namespace else str(name)


def _functions(
    tool: Fields, declared: dict[str, Declared], space: Json | None = None
) -> list[Json]:
    kind = tool.one_of("type", "function", "custom", *([] if space else ["namespace"]))
    if kind == "namespace":
        space = {
            "name": tool.take("name", str, REQUIRED),
            "about": tool.take("description", str, ""),
        }
        members = tool.each("tools", tool.take("tools", list, []))
        return [each for member in members for each in _functions(member, declared, space)]
    described = openai_options.tool(tool)
    function = described["function"]
    if not isinstance(name := function.get("name"), str):
        raise tool.refuse("name", "must be a string")
    if kind == "custom":
        function["parameters"] = _FREE_TEXT
    if space:
        function["name"] = f"{space['name']}__{name}"
        function["description"] = f"{space['about']} {function.get('description', '')}".strip()
    declared[function["name"]] = Declared(name, space["name"] if space else None, kind == "custom")
    return [described]


def _offering(tools: list[Json], choice: Any, declared: dict[str, Declared]) -> Json:
    if not isinstance(choice, dict):
        return openai_options.offering(tools, choice)

    def names(reference: Fields) -> list[str]:
        """A name without its namespace, or a namespace's own, stands for all that have it."""
        name = _model_name(reference)
        return [name] if name in declared else [k for k, v in declared.items() if name in v[:2]]

    fields = Fields(choice, "tool_choice")
    if choice["type"] != "allowed_tools":
        return openai_options.offering(tools, {"function": {"name": next(iter(names(fields)), "")}})
    allowed = [
        n for each in fields.each("tools", fields.take("tools", list, [])) for n in names(each)
    ]
    return openai_options.offering(tools, fields.one_of("mode", "auto", "required"), allowed)


def _messages(fields: Fields, tools: list[Any]) -> list[Json]:
    """Tools that the input declares are added to `tools`."""
    given = fields.take("input", str | list, REQUIRED)
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Json] = []

    def assistant() -> Json:
        """One turn can be several items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for raw, item in zip(given, fields.each("input", given), strict=True):
        kind = item.take("type", str)
        if kind in ("function_call", "custom_tool_call"):
            is_custom = kind == "custom_tool_call"
            arguments = (
                {"input": item.take("input", str, "")} if is_custom else item.take("arguments")
            )
            function = {"name": _model_name(item), "arguments": arguments}
            call = {"id": item.take("call_id", str, ""), "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"role": "tool", "tool_call_id": item.take("call_id", str, "")}
            messages.append(result | {"content": _parts(item, "output")})
        elif kind == "reasoning":
            parts = _parts(item, "content") or _parts(item, "summary")
            if text := "".join(part.get("text", "") for part in parts):
                assistant().setdefault("reasoning_details", []).append(text)
        elif kind == "additional_tools":
            tools += item.take("tools", list, [])
        elif kind != "message":  # what a hosted tool did
            messages.append({"role": "user", "content": as_text(raw)})
        elif (role := item.take("role", str, REQUIRED)) == "assistant":
            assistant()["content"] += _parts(item, "content")
        else:
            messages.append({"role": role, "content": _parts(item, "content")})
    return messages


def _parts(item: Fields, key: str) -> list[Json]:
    content = item.take(key, str | list, [])
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_part, item.each(key, content)))


def _part(part: Fields) -> Json:
    kind = part.take("type", str)
    if kind == "input_image":
        return {"type": "image_url", "image_url": part.take("image_url", str, REQUIRED)}
    return {
        "type": "text",
        "text": part.take("refusal" if kind == "refusal" else "text", str, REQUIRED),
    }
