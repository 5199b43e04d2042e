"""How much of a model goes to the GPUs, given all else that will need room there."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.backend import projector
from llamabind.backend.memory_estimate import c_paths, default_n_ctx, measure
from llamabind.backend.placement import Placement
from llamabind.backend.settings import Settings
from llamabind.backend.stopping import StopFlag
from llamabind.capi._library import ffi, lib
from llamabind.errors import Error
from llamabind.files.header import Header
from llamabind.runtime import native

# Bytes to leave free on each GPU, as llama-server does: CUDA aborts if it runs out while computing.
MARGIN = 1 << 30

_logger = logging.getLogger("llamabind")


class Traits(NamedTuple):
    """What a model keeps for each sequence."""

    recurrent: bool
    window: int

    @classmethod
    def of(cls, raw: Any) -> "Traits":
        recurrent = lib.llama_model_is_recurrent(raw) or lib.llama_model_is_hybrid(raw)
        return cls(recurrent, lib.llama_model_n_swa(raw))


class Demand(NamedTuple):
    """What a model is loaded for: one context, and perhaps a second that drafts for it."""

    settings: Callable[[Traits], Settings] = lambda traits: Settings()
    draft: Sequence[Header] = ()
    heads: bool = False


def fit(
    headers: Sequence[Header],
    placement: Placement,
    demand: Demand,
    find_projector: Callable[[], Path | None],
) -> int | None:
    """Lower what `placement` puts on the GPUs until the demand fits too.

    If anything had to move to RAM, it returns the size of the context that it planned for.
    """
    if not (placement.gpus and placement.flexible) or placement.params.vocab_only:
        return None
    if (traits := _read_traits(headers, placement)) is None:
        return None  # loading will say what is wrong with the file
    settings = demand.settings(traits)
    placement.check_cache(settings.kv_type)
    n_ctx = settings.n_ctx or default_n_ctx(headers[0])
    reserved = _reserve_for_drafts(headers, placement, demand, settings, n_ctx)
    with contextlib.suppress(Error):  # one that cannot be had fails at the first image
        if path := find_projector():
            reserved[next(iter(placement.gpus))] += projector.needs(path, placement).gpu_bytes

    margins = [MARGIN + reserved[name] for name in placement.gpus]
    margins += [0] * (lib.llama_max_devices() - len(margins))
    split = placement.keep("float[]", lib.llama_max_devices())
    overrides = placement.keep(
        "struct llama_model_tensor_buft_override[]", lib.llama_max_tensor_buft_overrides()
    )
    paths, context, model = c_paths(headers), settings.params(n_ctx), placement.params
    if lib.lb_fit(paths, len(paths), model, context[0], margins, split, overrides) != lib.LB_OK:
        # Loading is tried anyway, and gives the better error if the options are at fault.
        _logger.warning("Could not fit the model to the GPUs: %s", native.reason())
    return n_ctx if model.n_gpu_layers >= 0 else None


def _read_traits(headers: Sequence[Header], placement: Placement) -> Traits | None:
    """Some families have a window that no header mentions, so llama.cpp is asked."""
    params = ffi.new("struct llama_model_params *", placement.params[0])
    params.no_alloc, params.load_mode = True, lib.LLAMA_LOAD_MODE_NONE
    paths, stop = c_paths(headers), StopFlag()
    if not (raw := lib.lb_model_load(paths, len(paths), params[0], stop.raw)):
        return None
    try:
        return Traits.of(raw)
    finally:
        lib.llama_model_free(raw)


def _reserve_for_drafts(
    headers: Sequence[Header], placement: Placement, demand: Demand, settings: Settings, n_ctx: int
) -> Counter[str]:
    """The bytes that a draft model or the prediction heads will take on each device."""
    reserved: Counter[str] = Counter()
    settings = dataclasses.replace(settings, earlier_states=0, heads=demand.heads)
    with contextlib.suppress(Error):  # making the drafter will say what is wrong
        if demand.heads:
            for name, use in measure(headers, placement, settings.params(n_ctx)).items():
                reserved[name] += use.kv_cache + use.compute  # the weights are the model's own
        elif demand.draft:
            beside = placement.for_draft()
            for name, use in measure(demand.draft, beside, settings.params(n_ctx)).items():
                reserved[name] += sum(use)
    return reserved


def report(name: str, placement: Placement, layers: Sequence[str], n_ctx: int) -> None:
    """Say that a model will be slower than its user expects."""
    moved = [f"{layers.count('cpu')} of its {len(layers)} layers"] if "cpu" in layers else []
    if placement.has_experts_in_ram:
        moved.append("some of its feed-forward weights")
    if moved:
        _logger.warning(
            "%s does not fit on %s beside a context of %d tokens, so %s are in RAM. "
            "To be faster, lower n_ctx, or use kv_type='q8_0' or a smaller file.",
            name,
            ", ".join(placement.gpus),
            n_ctx,
            " and ".join(moved),
        )
