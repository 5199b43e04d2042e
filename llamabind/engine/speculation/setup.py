"""Checks `speculate=` and builds the drafter that it names."""

import dataclasses
import os
from typing import Literal, TypeAlias

from llamabind import checks
from llamabind.backend.defaults import Demand
from llamabind.backend.determinism import is_batch_invariant
from llamabind.backend.runner import Runner
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Kind, Weights
from llamabind.engine.speculation.drafters import Drafter, ModelDrafter, NgramDrafter
from llamabind.engine.speculation.mtp import LONGEST, MtpDrafter
from llamabind.errors import InvalidInputError
from llamabind.files.header import Header
from llamabind.files.progress import ProgressOption
from llamabind.files.source import Source, locate
from llamabind.runtime.lifetime import Lifetime

Speculate: TypeAlias = Source | Literal[False] | None


def checked(speculate: Speculate) -> Source | None:
    """The name of a method or the source of a draft model. Here None stands for no speculation."""
    if speculate is False:
        return None
    if speculate is None:
        return "auto"
    if not isinstance(speculate, str | os.PathLike):
        wanted = "'auto', False, 'ngram', 'mtp' or the source of a smaller model"
        raise checks.wrong_type("speculate", speculate, wanted)
    checks.path("speculate", speculate)
    return speculate


def find_draft(speculate: Source | None, progress: ProgressOption) -> list[Header]:
    """The files of the draft model, if `speculate` names one."""
    if speculate is None or speculate in ("auto", "ngram", "mtp"):
        return []
    return locate(speculate, None, progress).headers(progress)


def earlier_states(speculate: Source | None) -> int:
    """How many past recurrent states to keep. MTP drafts at every step, too often for checkpoints."""
    return LONGEST if speculate == "mtp" else 0


def drafter(
    speculate: Source, draft: list[Header], life: Lifetime, runner: Runner, settings: Settings
) -> Drafter | None:
    """A draft model runs on the target's device, and is freed with `life`."""
    target = runner.weights
    if speculate == "auto":  # a recurrent model would need a copy of its state to roll back a draft
        is_harmless = not target.recurrent and is_batch_invariant(target, settings)
        return NgramDrafter(only_if_exact=True) if is_harmless else None
    if speculate == "ngram":
        return NgramDrafter()
    settings = dataclasses.replace(settings, earlier_states=0)
    if speculate == "mtp":
        if not target.has_mtp:
            raise InvalidInputError("speculate='mtp' needs the model to be loaded with mtp=True.")
        settings = dataclasses.replace(settings, n_ctx=runner.n_ctx, mtp=True)
        return MtpDrafter(life, runner, Runner.for_text(life, target, settings, runner))
    settings = dataclasses.replace(settings, rope_scaling=None)
    demand = Demand(settings)
    weights = Weights(life, draft, target.placement.for_draft(), {}, lambda: None, demand)
    weights.require(Kind.GENERATOR)
    if _pieces(weights) != _pieces(target):
        raise InvalidInputError(
            f"{draft[0].path.name} has a different vocabulary from {target.headers[0].path.name}, so "
            "it cannot be the draft model. Use a smaller model of the same family, or speculate='ngram'."
        )
    return ModelDrafter(Runner.for_text(life, weights, settings, runner))


def _pieces(weights: Weights) -> object:
    return weights.vocab.pieces() if weights.vocab.has_text else weights.vocab.size
