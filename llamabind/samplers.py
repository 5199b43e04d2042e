"""Sampler steps: frozen values that `Model.sampler` turns into a chain.

Steps run in the order given. The last, and only the last, picks the token: `Greedy`, `Dist`,
`Mirostat`, `MirostatV2` or `AdaptiveP`. A seed of None draws fresh entropy for each chain.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llamabind import checks
from llamabind.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = [
    "XTC",
    "AdaptiveP",
    "Custom",
    "Dist",
    "Dry",
    "DynamicTemperature",
    "Grammar",
    "Greedy",
    "Infill",
    "LogitBias",
    "MinP",
    "Mirostat",
    "MirostatV2",
    "Penalties",
    "Step",
    "Temperature",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
]

_MAX_WINDOW = 1 << 20
_MAX_REPEAT = 2000
_MAX_GRAMMAR_BYTES = 1 << 20
# The first three alternatives step over literals, character classes and comments.
_REPETITION = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|\{[\s\d]*,\s*0*(\d+)')


class Step:
    """The base of all steps."""

    def _number(self, field: str, low: float, high: float) -> None:
        value = checks.number(f"{type(self).__name__}.{field}", getattr(self, field), low, high)
        object.__setattr__(self, field, value)

    def _integer(self, field: str, low: int = 0, high: int = checks.INT32_MAX) -> None:
        value = checks.integer(f"{type(self).__name__}.{field}", getattr(self, field), low, high)
        object.__setattr__(self, field, value)

    def _seed(self, seed: int | None) -> None:
        if seed is not None:
            self._integer("seed", 0, 2**64 - 1)

    def _strings(self, field: str, limit: int) -> None:
        name = f"{type(self).__name__}.{field}"
        values = tuple(checks.items(name, getattr(self, field), "strings"))
        checks.integer(f"The length of {name}", len(values), 0, limit)
        for value in values:
            checks.integer(
                f"The length of an item of {name}", len(checks.c_string(name, value)), 1, 1000
            )
        object.__setattr__(self, field, values)


@dataclass(frozen=True)
class Greedy(Step):
    """Pick the likeliest token."""


@dataclass(frozen=True)
class Dist(Step):
    """Pick a token at random, by its probability."""

    seed: int | None = None

    def __post_init__(self) -> None:
        self._seed(self.seed)


@dataclass(frozen=True)
class TopK(Step):
    """Keep the `k` likeliest tokens. 0 keeps all."""

    k: int

    def __post_init__(self) -> None:
        self._integer("k")


@dataclass(frozen=True)
class _Cutoff(Step):
    """A step that drops tokens by a probability, but keeps at least `min_keep`."""

    p: float
    min_keep: int = 1

    def __post_init__(self) -> None:
        self._number("p", 0, 1)
        self._integer("min_keep", 1)


class TopP(_Cutoff):
    """Keep the likeliest tokens whose probabilities add up to `p`."""


class MinP(_Cutoff):
    """Keep tokens that are at least `p` times as likely as the likeliest."""


class Typical(_Cutoff):
    """Keep the tokens of most typical surprise, up to a total probability of `p`."""


@dataclass(frozen=True)
class TopNSigma(Step):
    """Keep tokens within `n` standard deviations of the highest logit. 0 keeps all."""

    n: float

    def __post_init__(self) -> None:
        self._number("n", 0, 1e6)


@dataclass(frozen=True)
class Temperature(Step):
    """Divide the logits by `value`. 0 leaves only the likeliest token."""

    value: float

    def __post_init__(self) -> None:
        self._number("value", 0, 1e6)


@dataclass(frozen=True)
class DynamicTemperature(Step):
    """A temperature within `delta` of `value`, higher where the model is less sure."""

    value: float
    delta: float
    exponent: float = 1.0

    def __post_init__(self) -> None:
        for field in ("value", "delta", "exponent"):
            self._number(field, 0, 1e6)


@dataclass(frozen=True)
class XTC(Step):
    """With `probability`, drop all but the least likely of the tokens above `threshold`."""

    probability: float
    threshold: float = 0.1
    min_keep: int = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        self._number("probability", 0, 1)
        self._number("threshold", 0, 1)
        self._integer("min_keep", 1)
        self._seed(self.seed)


@dataclass(frozen=True)
class MirostatV2(Step):
    """Pick so that surprise stays near `tau`, adapting at rate `eta`."""

    tau: float = 5.0
    eta: float = 0.1
    seed: int | None = None

    def __post_init__(self) -> None:
        self._number("tau", 0, 50)
        self._number("eta", 0, 1)
        self._seed(self.seed)


@dataclass(frozen=True)
class Mirostat(MirostatV2):
    """The first version of `MirostatV2`, which estimates the distribution from `m` tokens."""

    m: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integer("m", 2)


@dataclass(frozen=True)
class AdaptiveP(Step):
    """Pick tokens whose probability is near `target`, on a moving average with `decay`."""

    target: float
    decay: float = 0.9
    seed: int | None = None

    def __post_init__(self) -> None:
        self._number("target", 0, 1)
        self._number("decay", 0, 0.99)
        self._seed(self.seed)


@dataclass(frozen=True)
class Penalties(Step):
    """Discourage the last `last_n` tokens that the sampler accepted."""

    repeat: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    last_n: int = 64

    def __post_init__(self) -> None:
        self._number("repeat", 1e-6, 1e6)
        self._number("frequency", -1e6, 1e6)
        self._number("presence", -1e6, 1e6)
        self._integer("last_n", 0, _MAX_WINDOW)


@dataclass(frozen=True)
class Dry(Step):
    """Discourage continuing a repeat of more than `allowed_length` tokens."""

    multiplier: float = 0.8
    base: float = 1.75
    allowed_length: int = 2
    last_n: int = 4096
    breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        self._number("multiplier", 0, 1e6)
        self._number("base", 1, 1e6)
        self._integer("allowed_length", 0, _MAX_WINDOW)
        self._integer("last_n", 0, _MAX_WINDOW)
        self._strings("breakers", 64)
        if any(len(breaker.encode()) > 40 for breaker in self.breakers):  # llama.cpp would cut it
            raise InvalidInputError("Each of Dry.breakers must be at most 40 bytes long.")


@dataclass(frozen=True)
class LogitBias(Step):
    """Add to the logits of some token ids. `-math.inf` bans a token."""

    biases: Mapping[int, float]

    def __post_init__(self) -> None:
        if not isinstance(self.biases, Mapping):
            raise checks.wrong_type("A logit bias", self.biases, "a dict of token id to bias")
        biases = {
            checks.integer("A token id in a logit bias", token): (
                bias
                if isinstance(bias, float) and bias == -math.inf
                else checks.number(f"The bias of token {token}", bias)
            )
            for token, bias in self.biases.items()
        }
        object.__setattr__(self, "biases", biases)

    def __hash__(self) -> int:
        return hash(frozenset(self.biases.items()))


@dataclass(frozen=True)
class Infill(Step):
    """For fill-in-the-middle: merge tokens that share a prefix, and end when the model would."""


@dataclass(frozen=True)
class Grammar(Step):
    """Allow only text that matches a GBNF grammar. It must precede steps that drop tokens.

    With triggers, text is free until one of the regular expressions or token ids appears.
    """

    gbnf: str
    root: str = "root"
    trigger_patterns: Sequence[str] = ()
    trigger_tokens: Sequence[int] = ()

    def __post_init__(self) -> None:
        size = len(checks.c_string("A grammar", self.gbnf))
        checks.integer("A grammar's size in bytes", size, 1, _MAX_GRAMMAR_BYTES)
        checks.c_string("Grammar.root", self.root)
        self._strings("trigger_patterns", 64)
        object.__setattr__(self, "trigger_tokens", tuple(checks.tokens(self.trigger_tokens)))
        for limit in filter(None, _REPETITION.findall(self.gbnf)):
            if len(limit) > 4 or int(limit) > _MAX_REPEAT:  # llama.cpp would drop the limit
                raise InvalidInputError(
                    f"GBNF enforces at most {_MAX_REPEAT} repetitions, not {limit[:20]}. "
                    "Lower the maximum or leave it out."
                )


@dataclass(frozen=True)
class Custom(Step):
    """Call `function(tokens, logits)`, which edits `logits` in place or returns new ones.

    `tokens` are those the sampler has accepted. `logits` spans the vocabulary, with minus
    infinity where an earlier step dropped a token. A bare function may stand for this step.
    """

    function: Callable[[list[int], NDArray[np.float32]], NDArray[np.float32] | None]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise checks.wrong_type("Custom.function", self.function, "a function")
