"""Translates a request to /v1/responses into an engine call."""

import functools
from typing import Any

from llamabind.chat.prompt.provider_formats import as_text
from llamabind.protocols.engine_call import EngineCall
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options
from llamabind.protocols.openai.responses_output import DeclaredTool, ResponseWriter

Json = dict[str, Any]
_LOGPROBS = "message.output_text.logprobs"
# Where this and other protocols put a message's content.
_CONTENT_KEYS = ("content", "output", "text", "parts", "images", "tool_calls", "function_call")
# A response has all of these, since typed clients need each key.
_UNSET: Json = dict.fromkeys(["error", "incomplete_details", "usage", "completed_at"])
_UNSET |= dict.fromkeys(["previous_response_id", "max_tool_calls"])
_UNSET |= dict.fromkeys(["safety_identifier", "prompt_cache_key"])
_UNSET |= {"store": False, "background": False, "service_tier": "default", "top_logprobs": 0}


def read(fields: Fields) -> EngineCall:
    if _LOGPROBS in (included := fields.take("include", list, [])):
        raise fields.refuse(
            "include", f"cannot hold {_LOGPROBS}. Use /v1/chat/completions for logprobs"
        )
    options = openai_options.sampling(fields) | fields.pass_through("parallel_tool_calls")
    options |= openai_options.max_tokens(fields, "max_output_tokens")
    form = fields.inner("text").take("format", dict) or {"type": "text"}
    options = openai_options.with_format(options, Fields(form, "text.format"))
    options |= openai_options.effort(fields.inner("reasoning"), "effort")
    options["template_args"] = fields.take("chat_template_kwargs", dict)
    if truncation := fields.one_of("truncation", None, "disabled", "auto"):
        options["overflow"] = "drop_oldest" if truncation == "auto" else "error"
    given, choice = fields.take("tools", list, []), fields.take("tool_choice", str | dict)
    listed = list(given)
    messages = _messages(fields, listed)
    if instructions := fields.take("instructions", str):
        messages.insert(0, {"role": "system", "content": instructions})
    declared: dict[str, DeclaredTool] = {}
    tools = [each for tool in fields.each("tools", listed) for each in _functions(tool, declared)]
    options = _tool_options(tools, choice, declared) | options
    echoed = _UNSET | {
        "instructions": instructions,
        "metadata": fields.take("metadata", dict, {}),
        "tools": list(map(_with_every_key, given)),
        "tool_choice": choice or "auto",
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
        "max_output_tokens": options.get("max_tokens"),
        "reasoning": {"effort": options.get("reasoning_effort"), "summary": None},
        "text": {"format": form},
        "truncation": truncation or "disabled",
        **{key: options.get(key) for key in ("temperature", "top_p")},
        **{key: options.get(key, 0) for key in ("presence_penalty", "frequency_penalty")},
    }
    writer = functools.partial(ResponseWriter, declared, echoed)
    call = EngineCall("chat", [messages], options, writer, not_applied=["include"] * bool(included))
    call.field_names["reasoning_effort"] = "reasoning.effort"
    return call


def _with_every_key(tool: Json) -> Json:
    is_function = tool["type"] == "function"
    return dict.fromkeys(("description", "parameters", "strict") if is_function else ()) | tool


def _qualified_name(holder: Fields) -> str:
    """The tool's name as the model sees it. It includes the namespace, since two may use the same name."""
    name, namespace = holder.take("name", str, ""), holder.take("namespace", str)
    return f"{namespace}__{name}" if namespace else str(name)


def _functions(
    tool: Fields, declared: dict[str, DeclaredTool], space: Json | None = None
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
        function |= _free_text(tool.inner("format"))
    if space:
        function["name"] = f"{space['name']}__{name}"
        function["description"] = f"{space['about']} {function.get('description', '')}".strip()
    declared[function["name"]] = DeclaredTool(
        name, space["name"] if space else None, kind == "custom"
    )
    return [described]


def _free_text(form: Fields) -> Json:
    """Describe a custom tool as a function with one parameter, `input`. Only a strict one is validated."""
    text = {"type": "string"}
    if form.take("type") == "grammar":
        if form.take("syntax") != "regex":
            raise form.refuse(
                "syntax", "must be regex, since this server cannot enforce a Lark grammar"
            )
        text["pattern"] = f"^(?:{form.take('definition', str, REQUIRED)})$"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return {"parameters": parameters, "strict": "pattern" in text}


def _tool_options(tools: list[Json], choice: Any, declared: dict[str, DeclaredTool]) -> Json:
    if not isinstance(choice, dict):
        return openai_options.tool_options(tools, choice)

    def names(reference: Fields) -> list[str]:
        """A bare tool name matches it in every namespace, and a namespace's name matches all its tools."""
        name = _qualified_name(reference)
        return [name] if name in declared else [k for k, v in declared.items() if name in v[:2]]

    fields = Fields(choice, "tool_choice")
    if choice["type"] != "allowed_tools":
        return openai_options.tool_options(
            tools, {"function": {"name": next(iter(names(fields)), "")}}
        )
    allowed = [
        n for each in fields.each("tools", fields.take("tools", list, [])) for n in names(each)
    ]
    return openai_options.tool_options(tools, fields.one_of("mode", "auto", "required"), allowed)


def _messages(fields: Fields, tools: list[Any]) -> list[Json]:
    """Convert the input items to messages. Tools that they declare are added to `tools`."""
    given = fields.take("input", str | list, REQUIRED)
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    messages: list[Json] = []

    def assistant() -> Json:
        """Return the current assistant message, since one turn can span several items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        return messages[-1]

    for raw, item in zip(given, fields.each("input", given), strict=True):
        kind = item.take("type", str) or "message"
        if kind in ("function_call", "custom_tool_call"):
            is_custom = kind == "custom_tool_call"
            arguments = (
                {"input": item.take("input", str, "")} if is_custom else item.take("arguments")
            )
            function = {"name": _qualified_name(item), "arguments": arguments}
            call = {"id": item.take("call_id", str, ""), "function": function}
            assistant().setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            result = {"role": "tool", "tool_call_id": item.take("call_id", str, "")}
            messages.append(result | {"content": item.take("output", default="")})
        elif kind == "reasoning":
            full, summary = _parts(item, "content"), _parts(item, "summary")
            texts = (part.take("text", str, "") for part in item.each("content", full or summary))
            if text := ("" if full else "\n\n").join(texts):
                assistant().setdefault("reasoning_details", []).append(text)
        elif kind == "additional_tools":
            tools += item.take("tools", list, [])
        elif kind != "message":  # what a hosted tool did
            messages.append({"role": "user", "content": as_text(raw)})
            continue
        elif (role := item.take("role", str, REQUIRED)) == "assistant":
            assistant()["content"] += _parts(item, "content")
        else:
            messages.append({"role": role, "content": _parts(item, "content")})
        if unread := next(filter(item.has, _CONTENT_KEYS), None):
            raise item.refuse(
                unread, f"would not reach the model, since a {kind} has no such field"
            )
    return messages


def _parts(item: Fields, key: str) -> list[Any]:
    content = item.take(key, str | list, [])
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
