"""A GGUF's generation settings: llama.cpp's `general.sampling.*` keys, and our own keys."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

from llamabind import checks
from llamabind.chat.prompt import messages as message_checks
from llamabind.engine.requests.keywords import CHECKS, MAX_WINDOW
from llamabind.engine.requests.request import Request
from llamabind.errors import InvalidInputError

# llama.cpp's names for its sampler steps, in its default order.
ORDER = (
    *("penalties", "dry", "top_n_sigma", "top_k", "typ_p"),
    *("top_p", "min_p", "xtc", "temperature"),
)
_STEPS = {
    name.replace("_", joiner): name
    for name in (*ORDER, "infill", "adaptive_p")
    for joiner in ("_", "-", "")
} | {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p"}

# Each key's option name, type and range. As in llama.cpp, a value outside the range is clamped.
_NUMBERS: dict[str, tuple[str, type, float, float]] = {
    "general.sampling.temp": ("temperature", float, 0, 1e6),
    "general.sampling.top_k": ("top_k", int, 0, checks.INT32_MAX),
    "general.sampling.top_p": ("top_p", float, 0, 1),
    "general.sampling.min_p": ("min_p", float, 0, 1),
    "general.sampling.xtc_probability": ("xtc_probability", float, 0, 1),
    "general.sampling.xtc_threshold": ("xtc_threshold", float, 0, 1),
    "general.sampling.penalty_last_n": ("repeat_last_n", int, -1, MAX_WINDOW),
}
# For these keys, a value outside the range is an error.
_STRICT_NUMBERS: dict[str, tuple[str, type, float, float]] = {
    "general.sampling.penalty_repeat": ("repeat_penalty", float, 1e-6, 1e6),
    "general.sampling.mirostat": ("mirostat", int, 0, 2),
    "general.sampling.mirostat_tau": ("mirostat_tau", float, 0, 50),
    "general.sampling.mirostat_eta": ("mirostat_eta", float, 0, 1),
    "llamabind.generation.typical_p": ("typical_p", float, 0, 1),
    "llamabind.generation.frequency_penalty": ("frequency_penalty", float, -1e6, 1e6),
    "llamabind.generation.presence_penalty": ("presence_penalty", float, -1e6, 1e6),
}
_INSTRUCTIONS = ("system", "developer")
_SEQUENCE = "general.sampling.sequence"
_SAMPLING = {key: row[0] for key, row in (_NUMBERS | _STRICT_NUMBERS).items()}
_SAMPLING[_SEQUENCE] = "sequence"


def sampling(metadata: Mapping[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """The model's sampling values by our names. Those that the request overrides may be invalid."""
    values = {}
    for key, name in _SAMPLING.items():
        if key in metadata and name not in overridden:
            try:
                values[name] = _read(key, metadata[key])
            except InvalidInputError as error:
                raise InvalidInputError(
                    f"The model's {error} Correct the file, or override it with "
                    f"{name if name in CHECKS else 'sampler'}=."
                ) from None
    return values


def _read(key: str, value: Any) -> Any:
    if key == _SEQUENCE:
        if not isinstance(value, str):
            raise checks.wrong_type(key, value, "a str")
        names = [name.strip().lower() for name in value.split(";") if name.strip()]
        if unknown := [name for name in names if name not in _STEPS]:
            raise InvalidInputError(f"{key} has the unknown step {checks.show(unknown[0])}.")
        return [_STEPS[name] for name in names] or ORDER
    _, kind, low, high = (_NUMBERS | _STRICT_NUMBERS)[key]
    if isinstance(value, str):  # llama.cpp reads every value from its text
        with contextlib.suppress(ValueError):
            value = float(value)
    if key in _NUMBERS:
        value = min(max(checks.number(key, value, -math.inf, math.inf), low), high)
    return kind(checks.number(key, value, low, high))


def keyword(metadata: Mapping[str, Any], name: str) -> Any:
    """The model's default for `max_tokens`, `min_tokens`, `stop`, `seed` or `max_length`, or None."""
    if (key := f"llamabind.generation.{name}") not in metadata:
        return None
    check = CHECKS[name].run if name in CHECKS else checks.integer
    return check(f"The model's {key}", metadata[key])


def with_messages(request: Request, metadata: Mapping[str, Any]) -> Request:
    """Add the model's example messages to a chat, and its system prompt if the chat has none."""
    system, examples = (metadata.get(f"llamabind.generation.{n}") for n in ("system", "messages"))
    chat: Any = request.prompt
    if not ((system or examples) and chat and isinstance(chat[0], dict)):
        return request
    start = next((i for i, m in enumerate(chat) if m["role"] not in _INSTRUCTIONS), len(chat))
    own = [{"role": "system", "content": system}] if system and not start else []
    try:
        own += checks.items("messages", examples or [], "message dicts")
        # A placeholder stands in for the request's messages, which are already checked.
        added = message_checks.check([*own, {"role": "user", "content": "."}])[:-1]
    except InvalidInputError as error:
        raise InvalidInputError(f"The model's stored messages are invalid. {error}") from None
    return dataclasses.replace(request, prompt=[*chat[:start], *added, *chat[start:]])
