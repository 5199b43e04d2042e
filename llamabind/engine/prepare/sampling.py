"""The sampler steps of a request: from its keywords, else the model's settings, else our fallbacks."""

import math
from typing import Any

from llamabind import samplers as s
from llamabind.backend.chain import AnswerPenalties
from llamabind.backend.weights import Weights
from llamabind.engine.prepare import model_settings
from llamabind.engine.prepare.model_settings import ORDER
from llamabind.engine.requests import sampling_fields
from llamabind.engine.requests.options import Options

_TEMPERATURE = 0.8
# These apply only when neither the request nor the model sets any cutoff.
_FALLBACK_CUTOFFS = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
_CUTOFFS = {*_FALLBACK_CUTOFFS, "typical_p", "top_n_sigma"}
_ON_HISTORY = ("penalties", "dry")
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
    own: dict[str, Any] = options.sampling | options.tuning
    model = model_settings.sampling(weights.metadata, own)
    if own.keys() & {*_CUTOFFS, "xtc_probability"}:
        model.pop("mirostat", None)  # it would replace the steps that the request asks for
    values: dict[str, Any] = model | own
    if not values.keys() & _CUTOFFS:
        values |= _FALLBACK_CUTOFFS
    # A model's own order may leave out a step that the request sets.
    order = list(values.get("sequence", ORDER))
    for name in ORDER:
        if name not in order and any(_STEP_OF.get(setting) == name for setting in own):
            later = ORDER[ORDER.index(name) :]
            order.insert(next((i for i, n in enumerate(order) if n in later), len(order)), name)
    return {"temperature": _TEMPERATURE} | values | {"sequence": order}


def _steps(values: dict[str, Any], seed: int, max_length: int, limit: int) -> list[s.Step]:
    temperature, order = values["temperature"], values["sequence"]
    tuned = sampling_fields.build(values, temperature, seed, max_length)
    named = {name: [step] for name, step in tuned.steps.items()}
    named |= {"penalties": _penalties(values, tuned.last_n, limit), "infill": [s.Infill()]}
    for name, kind in (("top_k", s.TopK), ("top_p", s.TopP), ("min_p", s.MinP)):
        if name in values:
            named[name] = [kind(values[name])]

    last: list[s.Step]
    if temperature == 0 and "temperature" in order:
        order, last = [name for name in order if name in _ON_HISTORY], [s.Greedy()]
    elif tuned.mirostat:
        order = [name for name in order if name in _ON_HISTORY]
        last = [s.Temperature(temperature), tuned.mirostat]
    else:
        last = [s.Dist(seed)]
    return [step for name in order for step in named.get(name, ())] + last


def _penalties(values: dict[str, Any], last_n: int, limit: int) -> list[s.Step]:
    steps: list[s.Step] = []
    if (repeat := values.get("repeat_penalty", 1)) != 1:
        steps.append(s.Penalties(repeat, last_n=last_n))
    frequency, presence = values.get("frequency_penalty", 0), values.get("presence_penalty", 0)
    if frequency or presence:
        whole_answer = min(limit, sampling_fields.MAX_WINDOW)
        steps.append(AnswerPenalties(1, frequency, presence, whole_answer))
    return steps
