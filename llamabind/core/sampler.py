"""`Sampler`: a llama.cpp sampler chain."""

from collections.abc import Iterable

from llamabind import checks
from llamabind.backend.chain import Chain, StepLike, check_steps
from llamabind.backend.weights import Weights
from llamabind.runtime.lifetime import Handle, Lifetime


class Sampler(Handle):
    """A chain of sampler steps and their state. Make one for each sequence with `Model.sampler`."""

    def __init__(self, model: Handle, weights: Weights, steps: Iterable[StepLike]) -> None:
        self._model, self._weights = model, weights
        checked = self._steps = check_steps(steps, weights.vocab.size)
        self._names = ", ".join(type(step).__name__ for step in checked)
        self._life = Lifetime("Sampler", model._life)
        self._life.survives_fork = True
        self._chain = self._life.build(lambda: Chain(weights, checked))
        self._life.on_free.append(self._chain.free)

    def _describe(self) -> str:
        return self._names

    def accept(self, tokens: Iterable[int]) -> None:
        """Record `tokens` that were chosen elsewhere. `Context.sample` records its own."""
        size = self._weights.vocab.size
        self._life.run(lambda: self._chain.accept(checks.tokens(tokens, size)), alone=True)

    def reset(self) -> None:
        """Forget the accepted tokens, and restart grammars and random generators."""
        self._life.run(self._chain.reset, alone=True)

    def clone(self) -> "Sampler":
        """Return a copy with the same state.

        The copy shares any Python function, and its `AdaptiveP` restarts from its seed.
        """
        self._life.check()
        copy = Sampler(self._model, self._weights, self._steps)
        self._life.run(lambda: copy._chain.take_state(self._chain), alone=True)
        return copy
