"""The sampler steps of a request: from its keywords, else the model's settings, else our fallbacks."""

import math
from typing import Any

from llamabind import samplers as s
from llamabind.backend.chain import AnswerPenalties
from llamabind.backend.weights import Weights
from llamabind.engine.prepare import model_settings
from llamabind.engine.prepare.model_settings import ORDER
from llamabind.engine.requests.keywords import CUTOFFS, MAX_WINDOW
from llamabind.engine.requests.options import Options

_DEFAULTS = {"temperature": 0.8, "repeat_last_n": 64, "xtc_threshold": 0.1, "dynatemp_exponent": 1}
_DEFAULTS |= {"mirostat_tau": 5, "mirostat_eta": 0.1}
_DEFAULTS |= {"dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": 4096}
# These apply only when neither the request nor the model sets any cutoff.
_FALLBACK_CUTOFFS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
_HISTORY_STEPS = ("penalties", "dry")
# The step that each of a request's settings needs.
_STEP_OF = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "top_n_sigma")}
_STEP_OF |= {"typical_p": "typ_p", "xtc_probability": "xtc", "dynatemp_range": "temperature"}
_STEP_OF |= {"repeat_penalty": "penalties", "dry_multiplier": "dry"}
_STEP_OF |= {"frequency_penalty": "penalties", "presence_penalty": "penalties"}


def for_tokens(options: Options, weights: Weights, max_length: int, limit: int) -> list[s.Step]:
    """The steps that pick each of up to `limit` tokens. Biases come first, as in llama.cpp's tools."""
    vocab, chain = weights.vocab, list[s.Step]()
    banned = vocab.suppressed + (vocab.endings if options.ignore_eos else [])
    if {"grammar", "a Grammar step"} & {*options.bindings}:
        banned += vocab.extra_endings  # llama.cpp's grammar would take them for text
    if banned:
        chain.append(s.LogitBias(dict.fromkeys(banned, -math.inf)))
    if options.logit_bias:
        chain.append(options.logit_bias)
    if options.logits_processor:
        chain.append(options.logits_processor)
    if options.sampler is not None:
        return chain + options.sampler
    return chain + _steps(_values(options, weights), options.seed, max_length, limit)


def for_labels(options: Options, weights: Weights) -> list[s.Step]:
    """The steps that pick one of `choices`. Only a temperature in the request makes that random."""
    if options.sampler is not None:
        return options.sampler
    if "temperature" not in options.sampling:
        return [s.Greedy()]
    steps = _steps(_values(options, weights), options.seed, 1, 1)
    return [step for step in steps if not isinstance(step, s.Penalties | s.Dry | s.Infill)]


def _values(options: Options, weights: Weights) -> dict[str, Any]:
    own = options.sampling
    model = model_settings.sampling(weights.metadata, own)
    if own.keys() & {*CUTOFFS, "xtc_probability"}:
        model.pop("mirostat", None)  # it would replace the steps that the request asks for
    values: dict[str, Any] = model | own
    if not values.keys() & CUTOFFS:
        values |= _FALLBACK_CUTOFFS
    # A model's own order may leave out a step that the request sets.
    order = list(values.get("sequence", ORDER))
    for name in ORDER:
        if name not in order and any(_STEP_OF.get(setting) == name for setting in own):
            later = ORDER[ORDER.index(name) :]
            order.insert(next((i for i, n in enumerate(order) if n in later), len(order)), name)
    return _DEFAULTS | values | {"sequence": order}


def _steps(values: dict[str, Any], seed: int, max_length: int, limit: int) -> list[s.Step]:
    temperature, order = values["temperature"], values["sequence"]
    named: dict[str, list[s.Step]] = {"infill": [s.Infill()]}
    named |= _history_steps(values, max_length, limit)
    for name, kind in (("top_k", s.TopK), ("top_p", s.TopP), ("min_p", s.MinP)):
        if name in values:
            named[name] = [kind(values[name])]
    if values.get("top_n_sigma", 0) > 0:
        named["top_n_sigma"] = [s.TopNSigma(values["top_n_sigma"])]
    if values.get("typical_p", 1) != 1:
        named["typ_p"] = [s.Typical(values["typical_p"])]
    if chance := values.get("xtc_probability"):
        named["xtc"] = [s.XTC(chance, values["xtc_threshold"], seed=seed)]
    scaling: s.Step = s.Temperature(temperature)
    if spread := values.get("dynatemp_range"):
        scaling = s.DynamicTemperature(temperature, spread, values["dynatemp_exponent"])
    named["temperature"] = [scaling]

    last: list[s.Step] = [s.Dist(seed)]
    if temperature == 0:
        order, last = [name for name in order if name in _HISTORY_STEPS], [s.Greedy()]
    elif version := values.get("mirostat"):
        order = [name for name in order if name in _HISTORY_STEPS]
        mirostat = s.Mirostat if version == 1 else s.MirostatV2
        tau, eta = values["mirostat_tau"], values["mirostat_eta"]
        last = [s.Temperature(temperature), mirostat(tau, eta, seed)]
    return [step for name in order for step in named.get(name, ())] + last


def _history_steps(values: dict[str, Any], max_length: int, limit: int) -> dict[str, list[s.Step]]:
    """The steps that look at earlier tokens."""

    def window(name: str) -> int:
        return min(MAX_WINDOW if values[name] < 0 else int(values[name]), max_length)

    penalties, dry = list[s.Step](), list[s.Step]()
    if (repeat := values.get("repeat_penalty", 1)) != 1:
        penalties.append(s.Penalties(repeat, last_n=window("repeat_last_n")))
    frequency, presence = values.get("frequency_penalty", 0), values.get("presence_penalty", 0)
    if frequency or presence:
        penalties.append(AnswerPenalties(1, frequency, presence, min(limit, MAX_WINDOW)))
    if multiplier := values.get("dry_multiplier"):
        allowed, last_n = window("dry_allowed_length"), window("dry_penalty_last_n")
        breakers = values.get("dry_sequence_breakers", s.Dry().breakers)
        dry.append(s.Dry(multiplier, values["dry_base"], allowed, last_n, breakers))
    return {"penalties": penalties, "dry": dry}
