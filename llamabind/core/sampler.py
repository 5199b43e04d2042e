"""`Sampler`."""

from collections.abc import Iterable

from llamabind import checks
from llamabind.capi import ffi
from llamabind.core.chain import Chain, StepLike, check_steps
from llamabind.core.weights import Weights
from llamabind.runtime.lifetime import Handle, Lifetime


class Sampler(Handle):
    """A chain of steps with its state. Make one with `Model.sampler` for each sequence."""

    def __init__(self, model: Handle, weights: Weights, steps: Iterable[StepLike]) -> None:
        self._model, self._weights = model, weights
        self._life = Lifetime("Sampler", model._life)
        self._life.survives_fork = True
        with self._life.building():
            self._chain = Chain(weights, check_steps(steps, weights.vocab.size))
            raw = self._chain.raw
            self._life.on_free.append(lambda: ffi.release(raw))

    def accept(self, tokens: Iterable[int]) -> None:
        """Record tokens that were chosen elsewhere. `Context.sample` records its own."""
        with self._life.use(alone=True):
            self._chain.accept(checks.tokens(tokens, self._weights.vocab.size))

    def reset(self) -> None:
        """Forget the accepted tokens, and restart grammars and random generators."""
        with self._life.use(alone=True):
            self._chain.reset()
