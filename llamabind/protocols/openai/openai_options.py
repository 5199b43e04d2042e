"""The fields of OpenAI's routes, as the engine's options."""

from typing import Any

from llamabind.engine.requests import sampling_fields
from llamabind.protocols.fields import REQUIRED, Fields

Json = dict[str, Any]
# vLLM's and llama-server's names for the engine's constraints.
_CONSTRAINTS = {"json": "schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}


def of_chat(fields: Fields) -> Json:
    options = sampling(fields) | _tools(fields) | fields.same("parallel_tool_calls")
    options |= max_tokens(fields, "max_completion_tokens", "max_tokens", "n_predict")
    options |= schema(fields.inner("response_format"))
    options |= _reasoning(fields)
    n_top = fields.take("top_logprobs", int, 0)
    options["logprobs"] = n_top if fields.take("logprobs", bool) or n_top else None
    return options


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
            wanted = {"function": Fields(wanted, "function_call").same("name")}
        return offering(older, wanted) | {"parallel_tool_calls": False}
    if not isinstance(choice, dict):
        return offering(tools, choice)
    if choice["type"] != "allowed_tools":
        named = Fields(choice, "tool_choice").inner("function")
        return offering(tools, {"function": named.same("name")})
    limit = Fields(choice, "tool_choice").inner("allowed_tools")
    names = [
        t.inner("function").take("name") for t in limit.each("tools", limit.take("tools", list, []))
    ]
    return offering(tools, limit.one_of("mode", "auto", "required"), names)


def _reasoning(fields: Fields) -> Json:
    """Each provider has a switch of its own, and some clients send them all."""
    inner, think = fields.inner("reasoning"), fields.take("think", bool | str)
    variables = fields.take("chat_template_kwargs", dict)
    options = {"reasoning_effort": think} if isinstance(think, str) else {}
    options |= effort(inner, "effort") | effort(fields, "reasoning_effort")
    mode = fields.inner("thinking").one_of("type", None, "auto", "adaptive", "enabled", "disabled")
    switches = {
        "enable_thinking": fields.take("enable_thinking", bool),
        "think": think,
        "reasoning.enabled": inner.take("enabled", bool),
        "thinking.type": {"enabled": True, "disabled": False}.get(mode),
    }
    given = {on: name for name, on in switches.items() if isinstance(on, bool)}
    if given and variables and isinstance(variables.get("enable_thinking"), bool):
        given.setdefault(variables.pop("enable_thinking"), "chat_template_kwargs.enable_thinking")
    if len(given) > 1:
        raise fields.refuse(given[True], f"turns thinking on, and {given[False]} turns it off")
    return options | {"thinking": next(iter(given), None), "template_args": variables}


def of_completion(fields: Fields) -> Json:
    options = sampling(fields) | fields.same("logprobs") | schema(fields.inner("response_format"))
    return options | max_tokens(fields, "max_tokens", "n_predict")


def sampling(fields: Fields) -> Json:
    options = fields.same("temperature", "top_p", "frequency_penalty", "presence_penalty", "min_p")
    options |= fields.same(
        "repeat_penalty", "ignore_eos", "grammar", "regex", "adapter", "top_k", "min_tokens"
    )
    options |= fields.same("cache_salt")
    options["tuning"] = fields.same(*sampling_fields.FIELDS)
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if options.get("grammar") == "":
        del options["grammar"]
    if (penalty := fields.take("repetition_penalty")) is not None:
        options["repeat_penalty"] = penalty
        options["tuning"].setdefault("repeat_last_n", -1)  # vLLM's covers the prompt and the answer
    stop = fields.take("stop", str | list)
    if stop is not None:
        options["stop"] = [
            text for text in ([stop] if isinstance(stop, str) else stop) if text != ""
        ]
    if (seed := fields.take("seed", int, -1)) != -1:
        options["seed"] = seed % 2**64
    if (skips := fields.take("skip_special_tokens", bool)) is not None:
        options["keep_special_tokens"] = not skips
    if not fields.take("cache_prompt", bool, True):
        options["cache"] = False
    return options | {"logit_bias": _biases(fields) or None} | _constraints(fields)


def _biases(fields: Fields) -> dict[int, Any]:
    given = fields.take("logit_bias", dict | list, {})
    if isinstance(given, list) and all(isinstance(p, list) and len(p) == 2 for p in given):
        given = {str(token): -float("inf") if bias is False else bias for token, bias in given}
    if isinstance(given, list) or not all(key.isdecimal() and len(key) < 10 for key in given):
        raise fields.refuse("logit_bias", "must have token ids for keys")
    return {int(token): bias for token, bias in given.items()}


def _constraints(fields: Fields) -> Json:
    inner, found = fields.inner("structured_outputs"), fields.same("json_schema")
    options = {"schema": found["json_schema"]} if found else {}
    for theirs, ours in _CONSTRAINTS.items():
        if (value := inner.take(theirs, default=fields.take(f"guided_{theirs}"))) is not None:
            options[ours] = value
    return options


def max_tokens(fields: Fields, *keys: str) -> Json:
    """From the first of these keys that is there. -1 sets no limit."""
    limits = [limit for key in keys if (limit := fields.take(key, int)) is not None]
    return {"max_tokens": None if limits[0] == -1 else limits[0]} if limits else {}


def effort(fields: Fields, key: str) -> Json:
    level = fields.take(key, str)
    return {} if level is None else {"reasoning_effort": level}


def asks_for_effort(options: Json) -> bool:
    return options.get("reasoning_effort") not in (None, "none")


def schema(wanted: Fields) -> Json:
    """From a `response_format` or a `text.format`."""
    kind = wanted.one_of("type", "text", "json_object", "json_schema")
    if kind == "text":
        return {}
    found = wanted.take("schema", dict)
    if kind == "json_object":
        return {"schema": {"type": "object"} if found is None else found}
    if found is None:
        found = wanted.inner("json_schema").take("schema", dict, REQUIRED)
    return {"schema": found}


def tool(function: Fields, parameters_key: str = "parameters") -> Json:
    """In both protocols a tool is strict only if it says so."""
    described = function.same("name", "description")
    described["parameters"] = function.take(parameters_key, dict)
    described["strict"] = function.take("strict", bool, False)
    return {"type": "function", "function": described}


def offering(tools: list[Json], choice: object, allowed: list[str] | None = None) -> Json:
    """The engine's options. `allowed` names the only tools that may be called this time."""
    if allowed is not None:
        tools = [tool for tool in tools if tool["function"].get("name") in allowed]
    options = {"tools": tools or None, "tool_choice": choice}
    # Whoever names a tool expects one call, and a small model would go on repeating it.
    return options | {"parallel_tool_calls": False} if isinstance(choice, dict) else options
