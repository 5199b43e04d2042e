"""Parameters that OpenAI's routes have in common."""

from typing import Any

from llamabind.server.fields import REQUIRED, Fields

# Bookkeeping, which changes no answer.
HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_THINKING = {
    None: None,
    "none": False,
    "minimal": 128,
    "low": 1024,
    "medium": 4096,
    "high": True,
    "xhigh": True,
}


def sampling(fields: Fields) -> dict[str, Any]:
    options = fields.same("temperature", "top_p", "frequency_penalty", "presence_penalty", "stop")
    options |= fields.same(
        "top_k", "min_p", "repeat_penalty", "ignore_eos", "grammar", "regex", "adapter"
    )
    if (seed := fields.take("seed", int)) is not None:
        options["seed"] = seed % 2**64
    biases = fields.take("logit_bias", dict, {})
    if not all(token.isdecimal() and len(token) < 10 for token in biases):
        raise fields.refuse("logit_bias", "must have token ids for keys")
    return options | {"logit_bias": {int(token): bias for token, bias in biases.items()} or None}


def thinking(fields: Fields, key: str) -> bool | int | None:
    return _THINKING[fields.one_of(key, *_THINKING)]


def schema(wanted: Fields, nested: bool) -> dict[str, Any] | None:
    """From a `response_format`, or with `nested` false a `text.format`."""
    kind, found = wanted.one_of("type", "text", "json_object", "json_schema"), None
    if kind == "json_object":
        found = wanted.take("schema", dict, {"type": "object"})
    elif kind == "json_schema":
        holder = wanted.inner("json_schema") if nested else wanted
        found = holder.take("schema", dict, REQUIRED)
        holder.same("name", "strict", "description")  # it is always enforced
        holder.done()
    wanted.done()
    return found


def tool(function: Fields, parameters_key: str = "parameters") -> dict[str, Any]:
    """In both protocols a tool is strict only if it says so."""
    described = function.same("name", "description") | {
        "parameters": function.take(parameters_key, dict)
    }
    described["strict"] = function.take("strict", bool, False)
    function.done("cache_control", "eager_input_streaming")
    return {"type": "function", "function": described}
