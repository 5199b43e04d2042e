"""Translates the fields that several routes share into the engine's options."""

import secrets
from typing import Any

from llamabind.checks import INT32_MAX
from llamabind.protocols.fields import REQUIRED, Fields
from llamabind.protocols.openai.openai_tables import ENGINE_KEYWORDS
from llamabind.protocols.problems import Problem

Json = dict[str, Any]
_ANY_OBJECT = {"type": "object"}
# vLLM's and llama-server's names for the engine's constraints.
_CONSTRAINTS = {"json": "schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}


def sampling(fields: Fields) -> Json:
    options = fields.pass_through(*ENGINE_KEYWORDS.split())
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if options.get("grammar") == "":
        del options["grammar"]
    if (penalty := fields.take("repetition_penalty")) is not None:
        options["repeat_penalty"] = penalty
        options.setdefault("repeat_last_n", -1)  # vLLM's covers the prompt and the answer
    stop = fields.take("stop", str | list)
    if stop is not None:
        options["stop"] = [
            text for text in ([stop] if isinstance(stop, str) else stop) if text != ""
        ]
    if (seed := fields.take("seed", int)) is not None:  # -1 is random, even if there is a default
        options["seed"] = secrets.randbits(31) if seed == -1 else seed % 2**64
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
    inner, found = fields.inner("structured_outputs"), fields.pass_through("json_schema")
    options = {}
    for theirs, ours in _CONSTRAINTS.items():
        if (value := inner.take(theirs, default=fields.take(f"guided_{theirs}"))) is not None:
            options[ours] = value
    return with_schema(options, found.get("json_schema"))


def with_schema(options: Json, schema: Any) -> Json:
    """Add a schema that another field gave. A request for any JSON object yields to a real schema."""
    earlier = options.get("schema")
    if schema is None or (earlier is not None and schema in (earlier, _ANY_OBJECT)):
        return options
    if earlier not in (None, _ANY_OBJECT):
        raise Problem(400, "The request has two different schemas. Send only one.")
    return options | {"schema": schema}


def max_tokens(fields: Fields, *keys: str) -> Json:
    """Read the first of these keys that is present. -1 sets no limit."""
    limits = [limit for key in keys if (limit := fields.take(key, int)) is not None]
    return {"max_tokens": INT32_MAX if limits[0] == -1 else limits[0]} if limits else {}


def effort(fields: Fields, key: str) -> Json:
    level = fields.take(key, str)
    return {} if level is None else {"reasoning_effort": level}


def with_format(options: Json, wanted: Fields) -> Json:
    """Add the schema of a `response_format` or a `text.format`."""
    kind = wanted.one_of("type", "text", "json_object", "json_schema")
    if kind == "text":
        return options
    found = wanted.take("schema", dict)
    if found is None and kind == "json_object":
        found = _ANY_OBJECT.copy()
    elif found is None:
        found = wanted.inner("json_schema").take("schema", dict, REQUIRED)
    return with_schema(options, found)


def tool(function: Fields, parameters_key: str = "parameters") -> Json:
    """In both protocols a tool is strict only if it says so."""
    described = function.pass_through("name", "description")
    described["parameters"] = function.take(parameters_key, dict)
    described["strict"] = function.take("strict", bool, False)
    return {"type": "function", "function": described}


def tool_options(tools: list[Json], choice: object, allowed: list[str] | None = None) -> Json:
    """Return the engine's tool options. `allowed` names the only tools that may be called this time."""
    if allowed is not None:
        tools = [tool for tool in tools if tool["function"].get("name") in allowed]
    options = {"tools": tools or None, "tool_choice": choice}
    # A client that names a tool expects one call, and a small model would go on repeating it.
    return options | {"parallel_tool_calls": False} if isinstance(choice, dict) else options
