"""The sampler steps of a request: from its keywords, else the model's metadata, else our defaults."""

import contextlib
import math

from llamabind import checks
from llamabind import samplers as s
from llamabind.backend.vocab import Vocab
from llamabind.backend.weights import Weights
from llamabind.engine import sampling_fields
from llamabind.engine.keywords import SAMPLING
from llamabind.engine.options import Options
from llamabind.errors import InvalidInputError

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repeat_penalty": 1.0}
_KEYS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


def defaults(weights: Weights) -> dict[str, float]:
    values = {**_DEFAULTS, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    for name in _DEFAULTS:
        value = weights.metadata.get(f"general.sampling.{_KEYS.get(name, name)}")
        with contextlib.suppress(InvalidInputError):  # absent, or nonsense
            values[name] = SAMPLING[name](name, 0 if value == -1 else checks.whole(value))
    return values


def adjusting(options: Options, vocab: Vocab, model_defaults: dict[str, float]) -> list[s.Step]:
    """The steps that act on particular tokens. They come first, as they do in llama.cpp's tools."""
    values = model_defaults | options.sampling
    chain: list[s.Step] = []
    if banned := vocab.suppressed + (vocab.endings if options.ignore_eos else []):
        chain.append(s.LogitBias(dict.fromkeys(banned, -math.inf)))
    if options.logit_bias:
        chain.append(options.logit_bias)
    if options.logits_processor:
        chain.append(options.logits_processor)
    if options.sampler is not None:
        return chain
    tuned = sampling_fields.build(options.tuning, values["temperature"], options.seed)
    amounts = values["repeat_penalty"], values["frequency_penalty"], values["presence_penalty"]
    if amounts != (1, 0, 0):
        chain.append(s.Penalties(*amounts, tuned.last_n))
    return chain + tuned.after_penalties


def picking(options: Options, model_defaults: dict[str, float]) -> list[s.Step]:
    values = model_defaults | options.sampling
    if options.sampler is not None:
        return options.sampler
    if values["temperature"] == 0:
        return [s.Greedy()]
    tuned = sampling_fields.build(options.tuning, values["temperature"], options.seed)
    if tuned.mirostat:
        return [s.Temperature(values["temperature"]), tuned.mirostat]
    return [
        *tuned.before_top_k,
        s.TopK(int(values["top_k"])),
        *tuned.after_top_k,
        s.TopP(values["top_p"]),
        s.MinP(values["min_p"]),
        *tuned.after_min_p,
        tuned.temperature,
        s.Dist(options.seed),
    ]
