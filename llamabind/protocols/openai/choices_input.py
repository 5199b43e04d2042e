"""Translates requests to /v1/chat/completions and /v1/completions into engine calls."""

import functools
from typing import Any

from llamabind.protocols.engine_call import EngineCall
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai.choices_output import ChatWriter, CompletionWriter
from llamabind.protocols.openai.openai_options import (
    effort,
    max_tokens,
    sampling,
    tool,
    tool_options,
    with_format,
)
from llamabind.protocols.openai.openai_tables import BUDGETS

Json = dict[str, Any]


def chat(fields: Fields) -> EngineCall:
    messages, has_functions = fields.take("messages", list, REQUIRED), fields.has("functions")
    _check_continuation(fields, messages)
    if system := fields.take("system", str | list):
        messages = [{"role": "system", "content": system}, *messages]
    options = _common(fields) | _tools(fields) | fields.pass_through("parallel_tool_calls")
    options |= max_tokens(fields, "max_completion_tokens", "max_tokens", "n_predict")
    variables = fields.take("chat_template_kwargs", dict, {})
    if documents := fields.take("documents", list):
        variables["documents"] = documents
    options |= _reasoning(fields, variables) | {"template_args": variables}
    n_top = fields.take("top_logprobs", int, 0)
    options["logprobs"] = n_top if fields.take("logprobs", bool) or n_top else None
    n, flags = _output_settings(fields, options)
    writer = functools.partial(ChatWriter, n, *flags, has_functions=has_functions)
    return EngineCall("chat", [messages], options, writer, n)


def completions(fields: Fields) -> EngineCall:
    options = _common(fields) | fields.pass_through("logprobs", "parse_special")
    options |= max_tokens(fields, "max_tokens", "n_predict")
    prompt = fields.take("prompt", str | list, REQUIRED)
    is_many = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts, echo = prompt if is_many else [prompt], fields.take("echo", bool, False)
    if suffix := fields.take("suffix", str):
        if echo or len(prompts) > 1 or not isinstance(prompts[0], str):
            raise fields.refuse(
                "suffix", "needs a single text prompt, and cannot be used with echo"
            )
        options["suffix"] = suffix
    n, flags = _output_settings(fields, options)
    writer = functools.partial(CompletionWriter, n, *flags, prompts=len(prompts))
    return EngineCall("generate", prompts, options, writer, n, echo, fallbacks={"max_tokens": 16})


def _common(fields: Fields) -> Json:
    return with_format(sampling(fields), fields.inner("response_format"))


def _output_settings(fields: Fields, options: Json) -> tuple[int, tuple[bool, bool]]:
    """Return `n`, and the writer's flags `has_logprobs` and `with_usage`."""
    with_usage = fields.inner("stream_options").take("include_usage", bool, False)
    n = fields.take("n", int, fields.take("n_cmpl", int, 1))
    return n, (options.get("logprobs") is not None, with_usage)


def _check_continuation(fields: Fields, messages: list[Any]) -> None:
    """The engine continues a last message exactly when it is the assistant's. These fields must agree."""
    last = messages[-1] if messages and isinstance(messages[-1], dict) else {}
    continues = last.get("role") == "assistant" and bool(last.get("content"))
    rule = "a last message is continued if it is the assistant's, and answered otherwise"
    for key, usual in (
        ("continue_final_message", continues),
        ("add_generation_prompt", not continues),
    ):
        if fields.take(key, bool, usual) != usual:
            raise fields.refuse(key, f"cannot be {str(not usual).lower()} here: {rule}")


def _tools(fields: Fields) -> Json:
    listed = fields.each("tools", fields.take("tools", list, []))
    tools = [tool(each.inner("function")) for each in listed]
    choice = fields.take("tool_choice", str | dict)
    older = [tool(each) for each in fields.each("functions", fields.take("functions", list, []))]
    wanted = fields.take("function_call", str | dict)
    if older or isinstance(wanted, dict):
        if tools or choice:
            raise fields.refuse("functions", "and function_call cannot be mixed with tools")
        if isinstance(wanted, dict):
            wanted = {"function": Fields(wanted, "function_call").pass_through("name")}
        return tool_options(older, wanted) | {"parallel_tool_calls": False}
    if not isinstance(choice, dict):
        return tool_options(tools, choice)
    if choice["type"] != "allowed_tools":
        named = Fields(choice, "tool_choice").inner("function")
        return tool_options(tools, {"function": named.pass_through("name")})
    limit = Fields(choice, "tool_choice").inner("allowed_tools")
    names = [
        t.inner("function").take("name") for t in limit.each("tools", limit.take("tools", list, []))
    ]
    return tool_options(tools, limit.one_of("mode", "auto", "required"), names)


def _reasoning(fields: Fields, variables: Json) -> Json:
    """Each provider has a switch of its own, and some clients send them all."""
    inner, thinking = fields.inner("reasoning"), fields.inner("thinking")
    think = fields.take("think", bool | str)
    options = {"reasoning_effort": think} if isinstance(think, str) else {}
    options |= effort(inner, "effort") | effort(fields, "reasoning_effort")
    mode = thinking.one_of("type", None, "auto", "adaptive", "enabled", "disabled")
    switches = {
        "enable_thinking": fields.take("enable_thinking", bool),
        "think": think,
        "reasoning.enabled": inner.take("enabled", bool),
        "thinking.type": {"enabled": True, "disabled": False}.get(mode),
    }
    given = {on: name for name, on in switches.items() if isinstance(on, bool)}
    budgets = [thinking.take("budget_tokens", int), inner.take("max_tokens", int)]
    budgets += [fields.take(key, int) for key in BUDGETS.split()]
    budgets = [budget for budget in budgets if budget not in (None, -1)]
    if (given or budgets) and isinstance(variables.get("enable_thinking"), bool):
        given.setdefault(variables.pop("enable_thinking"), "chat_template_kwargs.enable_thinking")
    if len(given) > 1:
        raise fields.refuse(given[True], f"turns thinking on, and {given[False]} turns it off")
    resolved = min(budgets) if budgets and False not in given else next(iter(given), None)
    return options | {"thinking": resolved}
