"""Translates a request to /v1/messages into an engine call."""

import functools
import re
from typing import Any

from llamabind.chat.prompt.provider_formats import as_text
from llamabind.protocols.anthropic.messages_output import MessageWriter
from llamabind.protocols.engine_call import EngineCall
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai import openai_options

Json = dict[str, Any]
# Claude Code's billing header. It changes with each request, so it would defeat the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)+\s*")


def read(fields: Fields) -> EngineCall:
    return _read(fields, fields.take("max_tokens", int, REQUIRED))


def read_for_counting(fields: Fields) -> EngineCall:
    return _read(fields, 0)


def _read(fields: Fields, limit: int) -> EngineCall:
    options = fields.pass_through("temperature", "top_p", "top_k", "cache_salt", "priority")
    options["max_tokens"] = limit
    if not fields.take("cache_prompt", bool, True):
        options["cache"] = False
    options["stop"] = fields.take("stop_sequences", list)
    tools = list(map(_tool, fields.each("tools", fields.take("tools", list, []))))
    choice, thinking, output = map(fields.inner, ("tool_choice", "thinking", "output_config"))
    kind = choice.take("type", str)
    wanted = {"any": "required", "tool": {"function": choice.pass_through("name")}}.get(kind, kind)
    options |= openai_options.tool_options(tools, wanted)
    if (only_one := choice.take("disable_parallel_tool_use", bool)) is not None:
        options["parallel_tool_calls"] = not only_one
    mode = thinking.take("type", str)
    if mode == "enabled":
        options["thinking"] = thinking.take("budget_tokens", int, REQUIRED)
    elif mode:
        options["thinking"] = None if mode == "adaptive" else False
    options |= openai_options.effort(output, "effort")
    for wanted_format in (fields.inner("output_format"), output.inner("format")):
        options = openai_options.with_format(options, wanted_format)

    options["template_args"] = variables = fields.take("chat_template_kwargs", dict, {})
    messages = fields.take("messages", list, REQUIRED)
    if system := _without_billing(fields.take("system", str | list, "")):
        messages = [{"role": "system", "content": system}, *messages]
    call = EngineCall("chat", [messages], options, functools.partial(MessageWriter, limit))
    call.field_names["reasoning_effort"] = "output_config.effort"
    if not mode and "enable_thinking" not in variables:
        call.fallbacks["thinking"] = False  # in this protocol it is off unless asked for
    return call


def _tool(fields: Fields) -> Json:
    tool = openai_options.tool(fields, "input_schema")
    if examples := fields.take("input_examples", list):
        about = tool["function"].get("description", "")
        tool["function"]["description"] = f"{about}\nExamples: {as_text(examples)}".lstrip()
    return tool


def _without_billing(content: Any) -> Any:
    if isinstance(content, str):
        return _BILLING.sub("", content)
    if isinstance(content, list):
        return [part for part in map(_without_billing, content) if part]
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return (text := _BILLING.sub("", content["text"])) and content | {"text": text}
    return content
