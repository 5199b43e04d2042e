"""llama-server's further sampling fields, as sampler steps."""

from typing import Any, NamedTuple

from llamabind import checks
from llamabind import samplers as s

_DRY = ("multiplier", "base", "allowed_length", "penalty_last_n", "sequence_breakers")
FIELDS = (
    *("repeat_last_n", "typical_p", "top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("dynatemp_range", "dynatemp_exponent", "mirostat", "mirostat_tau", "mirostat_eta"),
    *(f"dry_{name}" for name in _DRY),
)
_WHOLE_CONTEXT = 1 << 16  # for a length of -1


class Tuning(NamedTuple):
    """Steps for their places in a chain, in llama.cpp's order."""

    last_n: int  # for the penalties
    after_penalties: list[s.Step]
    before_top_k: list[s.Step]
    after_top_k: list[s.Step]
    after_min_p: list[s.Step]
    temperature: s.Step
    mirostat: s.Step | None  # it replaces the cutoffs and the draw


def build(fields: dict[str, Any], temperature: float, seed: int) -> Tuning:
    """Raises for a wrong value, as the steps do."""

    def number(name: str, default: float) -> float:
        return checks.number(name, fields.get(name, default))

    def length(name: str, default: int) -> int:
        given = checks.integer(name, fields.get(name, default), -1, 1 << 20)
        return _WHOLE_CONTEXT if given < 0 else given

    tuning = Tuning(length("repeat_last_n", 64), [], [], [], [], s.Temperature(temperature), None)
    if multiplier := number("dry_multiplier", 0):
        allowed, last_n = length("dry_allowed_length", 2), length("dry_penalty_last_n", 4096)
        breakers = fields.get("dry_sequence_breakers", s.Dry().breakers)
        dry = s.Dry(multiplier, number("dry_base", 1.75), allowed, last_n, breakers)
        tuning.after_penalties.append(dry)
    if (sigmas := number("top_n_sigma", 0)) > 0:
        tuning.before_top_k.append(s.TopNSigma(sigmas))
    if (typical := number("typical_p", 1)) != 1:
        tuning.after_top_k.append(s.Typical(typical))
    if chance := number("xtc_probability", 0):
        tuning.after_min_p.append(s.XTC(chance, number("xtc_threshold", 0.1), seed=seed))
    if spread := number("dynatemp_range", 0):
        dynamic = s.DynamicTemperature(temperature, spread, number("dynatemp_exponent", 1))
        tuning = tuning._replace(temperature=dynamic)
    if version := checks.integer("mirostat", fields.get("mirostat", 0), 0, 2):
        kind = s.Mirostat if version == 1 else s.MirostatV2
        step = kind(number("mirostat_tau", 5), number("mirostat_eta", 0.1), seed)
        tuning = tuning._replace(mirostat=step)
    return tuning
