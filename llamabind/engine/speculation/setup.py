"""From `speculate=` to a drafter."""

import dataclasses

from llamabind.backend.placement import Placement
from llamabind.backend.runner import Runner
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Kind, Weights
from llamabind.core.model import Model
from llamabind.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from llamabind.engine.speculation.heads import LONGEST, HeadsDrafter
from llamabind.errors import InvalidInputError
from llamabind.files.header import read_model
from llamabind.files.source import Source, locate
from llamabind.runtime.lifetime import Lifetime


def earlier_states(speculate: Source | None, weights: Weights) -> int:
    """Heads draft at every step, where a checkpoint of a recurrent state each time would cost too much."""
    if speculate != "mtp":
        return 0
    if not weights.has_heads:
        raise InvalidInputError("speculate='mtp' needs the model to be loaded with mtp=True.")
    return LONGEST if weights.recurrent else 0


def drafter(
    speculate: Source,
    life: Lifetime,
    target: Model,
    runner: Runner,
    settings: Settings,
    progress: bool | None,
) -> Drafter:
    """A draft model runs on the target's device, and is freed with `life`."""
    if speculate == "ngram":
        return NgramDrafter()
    settings = dataclasses.replace(settings, earlier_states=0)
    if speculate == "mtp":
        settings = dataclasses.replace(settings, n_ctx=runner.n_ctx, heads=True)
        return HeadsDrafter(life, runner, Runner.for_text(life, runner.weights, settings, runner))
    headers = read_model(locate(speculate, None, progress).path(progress))
    device = "cpu" if target.device.startswith("rpc") else target.device
    weights = Weights(life, headers, Placement(device), {}, lambda: None)
    weights.require(Kind.GENERATOR)
    if _pieces(weights) != _pieces(runner.weights):
        raise InvalidInputError(
            f"{headers[0].path.name} has another vocabulary than {target.path.name}, so it cannot "
            "draft for it. Use a smaller model of the same family, or speculate='ngram'."
        )
    settings = dataclasses.replace(settings, rope_scaling=None)
    return ModelDrafter(Runner.for_text(life, weights, settings, runner))


def _pieces(weights: Weights) -> object:
    return weights.vocab.pieces() if weights.vocab.has_text else weights.vocab.size
