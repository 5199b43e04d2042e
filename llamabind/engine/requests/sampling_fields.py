"""llama-server's further sampling fields, as sampler steps."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llamabind import checks
from llamabind import samplers as s

_DRY = ("multiplier", "base", "allowed_length", "penalty_last_n", "sequence_breakers")
FIELDS = (
    *("repeat_last_n", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("dynatemp_range", "dynatemp_exponent", "mirostat", "mirostat_tau", "mirostat_eta"),
    *(f"dry_{name}" for name in _DRY),
)
MAX_WINDOW = 1 << 20  # of tokens that a penalty looks back over


class Tuning(NamedTuple):
    """What the fields add to a sampler."""

    last_n: int  # for the repeat penalty
    steps: dict[str, s.Step]  # those that are on, by their names in llama.cpp's sampler order
    mirostat: s.Step | None  # it replaces the cutoffs and picks the token


def build(
    fields: Mapping[str, Any], temperature: float, seed: int, max_length: int = MAX_WINDOW
) -> Tuning:
    """Raises for a wrong value, as the steps do. A window of -1 covers `max_length` tokens."""

    def number(name: str, default: float) -> float:
        return checks.number(name, fields.get(name, default))

    def length(name: str, default: int) -> int:
        given = checks.integer(name, fields.get(name, default), -1, MAX_WINDOW)
        return min(MAX_WINDOW if given < 0 else given, max_length)

    steps: dict[str, s.Step] = {"temperature": s.Temperature(temperature)}
    if multiplier := number("dry_multiplier", 0):
        allowed, last_n = length("dry_allowed_length", 2), length("dry_penalty_last_n", 4096)
        breakers = fields.get("dry_sequence_breakers", s.Dry().breakers)
        steps["dry"] = s.Dry(multiplier, number("dry_base", 1.75), allowed, last_n, breakers)
    if (sigmas := number("top_n_sigma", 0)) > 0:
        steps["top_n_sigma"] = s.TopNSigma(sigmas)
    if (typical := number("typical_p", 1)) != 1:
        steps["typ_p"] = s.Typical(typical)
    if chance := number("xtc_probability", 0):
        steps["xtc"] = s.XTC(chance, number("xtc_threshold", 0.1), seed=seed)
    if spread := number("dynatemp_range", 0):
        exponent = number("dynatemp_exponent", 1)
        steps["temperature"] = s.DynamicTemperature(temperature, spread, exponent)
    mirostat = None
    if version := checks.integer("mirostat", fields.get("mirostat", 0), 0, 2):
        kind = s.Mirostat if version == 1 else s.MirostatV2
        mirostat = kind(number("mirostat_tau", 5), number("mirostat_eta", 0.1), seed)
    return Tuning(length("repeat_last_n", 64), steps, mirostat)
