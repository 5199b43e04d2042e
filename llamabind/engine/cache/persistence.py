"""`save_cache` and `load_cache`. Functions that take the `PrefixCache` run on the worker's thread."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from llamabind import checks
from llamabind.backend import statefile
from llamabind.backend.runner import Runner
from llamabind.backend.settings import Settings
from llamabind.engine.cache.prefix_cache import PrefixCache, Scope, Slot
from llamabind.errors import InvalidInputError
from llamabind.tokens import common_length


def save(cache: PrefixCache, runner: Runner, settings: Settings, path: Path) -> None:
    slots = [slot for slot in cache.slots if slot.tokens and not slot.scope.private]
    for slot in sorted(slots, key=lambda slot: slot.used):
        if not runner.needs_checkpoints and any(
            other is not slot and _covers(other, slot) for other in slots
        ):
            slots.remove(slot)
    slots.sort(key=lambda slot: (slot.busy, slot.used))
    blobs: list[Callable[[], Any]] = [
        functools.partial(runner.snapshot, slot.seq) for slot in slots
    ]
    blobs += [
        functools.partial(slot.checkpoints.get, at) for slot in slots for at in slot.checkpoints
    ]
    header = {
        "kind": "cache",
        "sequences": [slot.tokens for slot in slots],
        "slots": [
            {"scope": slot.scope.to_json(), "checkpoints": list(slot.checkpoints)} for slot in slots
        ],
    }
    statefile.write(path, runner.weights, settings.cache_format(), header, blobs)


def _covers(longer: Slot, slot: Slot) -> bool:
    shared = common_length(longer.tokens, slot.tokens)
    return longer.scope == slot.scope and shared == len(slot.tokens)


def read(runner: Runner, settings: Settings, path: Path) -> tuple[statefile.SavedState, list[Slot]]:
    """The saved slots, oldest first. Their `seq` is the index of their blob."""
    state = statefile.read(path, runner.weights, settings.cache_format(), "cache")
    extra, slots = iter(state.blobs[len(state.sequences) :]), []
    try:
        for i, (tokens, entry) in enumerate(
            zip(state.sequences, state.header["slots"], strict=True)
        ):
            points = {
                checks.integer("A checkpoint", at, 1, len(tokens)): next(extra)
                for at in entry["checkpoints"]
            }
            scope = Scope.from_json(entry["scope"])
            if not state.current:
                scope = scope._replace(
                    adapter_set=runner.weights.adapters.resolve(scope.adapter_set)
                )
            slots.append(Slot(i, tokens, scope, dict(points)))
    except (KeyError, TypeError, ValueError, StopIteration):
        raise InvalidInputError(f"{path} is damaged. Save it again.") from None
    return state, slots


def restore(cache: PrefixCache, runner: Runner, state: statefile.SavedState, saved: Slot) -> bool:
    """Put a saved slot back. If that cannot be done, the caller evaluates its tokens instead."""
    if not state.current or not 0 < len(saved.tokens) <= runner.max_length:
        return False
    checkpoints = {at: np.array(data) for at, data in saved.checkpoints.items()}
    return cache.restore(saved.tokens, saved.scope, state.blobs[saved.seq], checkpoints)


def computable(runner: Runner, saved: Slot) -> list[int]:
    """The tokens that can be evaluated again, which are those before the first image."""
    return list(itertools.takewhile(lambda token: token >= 0, saved.tokens[: runner.max_length]))
