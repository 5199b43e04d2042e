"""Sampler steps: frozen values that `Model.sampler` turns into a chain.

Steps run in the order given. The last, and only the last, picks the token: `Greedy`, `Dist`,
`Mirostat`, `MirostatV2` or `AdaptiveP`. With a seed of None, each chain gets a random seed.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_args

from llamabind import checks
from llamabind.errors import InvalidInputError
from llamabind.keyword_hints import is_callable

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

_MAX_REPEAT = 2000
_MAX_GRAMMAR_BYTES = 1 << 20
# Finds the upper bound of each {m,n}. The first three alternatives skip literals, character classes and comments.
_REPETITION = re.compile(r'"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?|#.*|\{[\s\d]*,\s*0*(\d+)')


class _Range(NamedTuple):
    """The values that a step's field may have."""

    low: float
    high: float


_Count = Annotated[int, _Range(0, checks.INT32_MAX)]
_Kept = Annotated[int, _Range(1, checks.INT32_MAX)]
_Window = Annotated[int, _Range(0, 1 << 20)]
_Seed = Annotated[int | None, _Range(0, 2**64 - 1)]
_Share = Annotated[float, _Range(0, 1)]
_Amount = Annotated[float, _Range(0, 1e6)]


class Step:
    """The base of all steps."""

    def __post_init__(self: Any) -> None:
        """Check each field that declares a `_Range`."""
        for field in fields(self):
            match get_args(field.type), getattr(self, field.name):
                case (kind, _Range(low, high)), value if value is not None or kind in (int, float):
                    check: Any = checks.number if kind is float else checks.integer
                    name = f"{type(self).__name__}.{field.name}"
                    object.__setattr__(self, field.name, check(name, value, low, high))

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
    """Pick a token at random, in proportion to its probability."""

    seed: _Seed = None


@dataclass(frozen=True)
class TopK(Step):
    """Keep the `k` likeliest tokens. 0 keeps all."""

    k: _Count


@dataclass(frozen=True)
class _Cutoff(Step):
    """A step that drops tokens by a probability, but keeps at least `min_keep`."""

    p: _Share
    min_keep: _Kept = 1


class TopP(_Cutoff):
    """Keep the likeliest tokens whose probabilities add up to `p`."""


class MinP(_Cutoff):
    """Keep tokens that are at least `p` times as likely as the likeliest."""


class Typical(_Cutoff):
    """Locally typical sampling: keep the most typical tokens, up to a total probability of `p`."""


@dataclass(frozen=True)
class TopNSigma(Step):
    """Keep tokens within `n` standard deviations of the highest logit. 0 keeps all."""

    n: _Amount


@dataclass(frozen=True)
class Temperature(Step):
    """Divide the logits by `value`. 0 leaves only the likeliest token."""

    value: _Amount


@dataclass(frozen=True)
class DynamicTemperature(Step):
    """Apply a temperature within `delta` of `value`, which is higher where the entropy is higher."""

    value: _Amount
    delta: _Amount
    exponent: _Amount = 1.0


@dataclass(frozen=True)
class XTC(Step):
    """With `probability`, drop all but the least likely of the tokens above `threshold`."""

    probability: _Share
    threshold: _Share = 0.1
    min_keep: _Kept = 1
    seed: _Seed = None


@dataclass(frozen=True)
class MirostatV2(Step):
    """Pick tokens so that their surprise stays near `tau`, with the learning rate `eta`."""

    tau: Annotated[float, _Range(0, 50)] = 5.0
    eta: _Share = 0.1
    seed: _Seed = None


@dataclass(frozen=True)
class Mirostat(MirostatV2):
    """Version 1 of Mirostat, which estimates the distribution from the `m` likeliest tokens."""

    m: Annotated[int, _Range(2, checks.INT32_MAX)] = 100


@dataclass(frozen=True)
class AdaptiveP(Step):
    """Pick tokens whose probability is near `target`, tracked by a moving average with `decay`."""

    target: _Share
    decay: Annotated[float, _Range(0, 0.99)] = 0.9
    seed: _Seed = None


@dataclass(frozen=True)
class Penalties(Step):
    """Apply repetition, frequency and presence penalties to the last `last_n` accepted tokens."""

    repeat: Annotated[float, _Range(1e-6, 1e6)] = 1.0
    frequency: Annotated[float, _Range(-1e6, 1e6)] = 0.0
    presence: Annotated[float, _Range(-1e6, 1e6)] = 0.0
    last_n: _Window = 64


@dataclass(frozen=True)
class Dry(Step):
    """The DRY sampler: penalize tokens that would extend a repetition past `allowed_length` tokens."""

    multiplier: _Amount = 0.8
    base: Annotated[float, _Range(1, 1e6)] = 1.75
    allowed_length: _Window = 2
    last_n: _Window = 4096
    breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        super().__post_init__()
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
    """For fill-in-the-middle: merge tokens that share a prefix, and stop if an end token is likely."""


@dataclass(frozen=True)
class Grammar(Step):
    """Allow only text that matches a GBNF grammar. It must precede steps that drop tokens.

    With triggers, the grammar applies only once one of the regular expressions or token ids appears.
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
    infinity where an earlier step dropped a token. You can also pass the function itself as a step.
    """

    function: "Callable[[list[int], NDArray[np.float32]], NDArray[np.float32] | None]"

    def __post_init__(self) -> None:
        if not is_callable(self.function):
            raise checks.wrong_type("Custom.function", self.function, "a function")
