"""Deciding how much of a model to offload to the GPUs, given what else needs memory there."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.backend import projector
from llamabind.backend.memory_estimate import MemoryUse, c_paths, default_n_ctx, measure
from llamabind.backend.placement import Placement
from llamabind.backend.settings import Settings
from llamabind.backend.stopping import StopFlag
from llamabind.capi._library import ffi, lib
from llamabind.errors import BackendError, Error
from llamabind.files.header import Header
from llamabind.runtime import native

# Bytes to leave free on each GPU, as llama-server does: CUDA aborts if it runs out while computing.
MARGIN = 1 << 30
FULL = MARGIN // 2  # with less free, CUDA may abort even when the model's weights are in RAM

_logger = logging.getLogger("llamabind")


class Traits(NamedTuple):
    """Whether a model keeps a recurrent state, and the size of its sliding window (0 for none)."""

    recurrent: bool
    window: int

    @classmethod
    def of(cls, raw: Any) -> "Traits":
        recurrent = lib.llama_model_is_recurrent(raw) or lib.llama_model_is_hybrid(raw)
        return cls(recurrent, lib.llama_model_n_swa(raw))


class OffloadPlanner:
    """Measures contexts against the GPUs' free memory, and offloads the layers that fit beside one."""

    def __init__(
        self,
        headers: Sequence[Header],
        placement: Placement,
        draft: Sequence[Header],
        mtp: bool,
        find_projector: Callable[[], Path | None] | None = None,
    ) -> None:
        """Without `find_projector` the model is loaded already, so its layers stay where they are."""
        self.headers, self.placement = headers, placement
        self._draft, self._mtp, self._is_loaded = draft, mtp, find_projector is None
        self.free = placement.free_memory()
        self.room = {name: free - MARGIN for name, free in self.free.items()}
        with contextlib.suppress(Error):  # a missing projector is reported at the first image
            if find_projector and (path := find_projector()):
                self.room[next(iter(self.room))] -= projector.needs(path, placement).gpu_bytes

    def _params(self, settings: Settings) -> Any:
        return settings.params(settings.n_ctx or default_n_ctx(self.headers[0]))

    def use(self, settings: Settings) -> dict[str, MemoryUse]:
        """The memory still to be allocated on each device. A drafter's memory all counts as compute."""
        drafter = self._drafter_bytes(settings)
        return {
            name: MemoryUse(
                0 if self._is_loaded else use.weights, use.kv_cache, use.compute + drafter[name]
            )
            for name, use in measure(self.headers, self.placement, self._params(settings)).items()
        }

    def spare(self, settings: Settings) -> dict[str, int]:
        """The bytes that such a context would leave on each GPU, beyond the margin."""
        use = self.use(settings)
        return {name: room - sum(use.get(name, ())) for name, room in self.room.items()}

    def fit(self, settings: Settings) -> None:
        """Offload less of the model, until a context with these settings fits too."""
        if self._is_loaded:
            return
        if not self._try_to_fit(settings):
            # Loading is tried anyway, and gives the better error if the options are at fault.
            _logger.warning("Could not fit the model to the GPUs: %s", native.reason())
        full = [n for n, free in self.free.items() if n.startswith("cuda") and free < FULL]
        if len(full) == len(self.free):
            raise BackendError(
                f"Could not use {full[0]}: out of memory: {self.free[full[0]] >> 20} MiB is free. "
                "Stop other programs that use the GPU, or pass device='cpu'."
            )

    def fits_same_layers(self, settings: Settings) -> bool:
        """Make room for a larger context if no layer has to leave the GPUs. Experts may move to RAM."""
        if self._is_loaded:
            return min(self.spare(settings).values()) >= 0
        model = self.placement.params
        before = ffi.new("struct llama_model_params *", model[0])
        model.n_gpu_layers, model.tensor_split, model.tensor_buft_overrides = -1, ffi.NULL, ffi.NULL
        if self._try_to_fit(settings) and model.n_gpu_layers >= before.n_gpu_layers:
            return True
        model[0] = before[0]
        return False

    def _try_to_fit(self, settings: Settings) -> bool:
        placement, drafter = self.placement, self._drafter_bytes(settings)
        margins = [free - self.room[name] + drafter[name] for name, free in self.free.items()]
        margins += [0] * (lib.llama_max_devices() - len(margins))
        split = placement.keep("float[]", lib.llama_max_devices())
        overrides = placement.keep(
            "struct llama_model_tensor_buft_override[]", lib.llama_max_tensor_buft_overrides()
        )
        paths, context, model = c_paths(self.headers), self._params(settings), placement.params
        status = lib.lb_fit(paths, len(paths), model, context[0], margins, split, overrides)
        return bool(status == lib.LB_OK)

    def _drafter_bytes(self, settings: Settings) -> Counter[str]:
        """The bytes that a draft model or the MTP layers will need on each device."""
        needed: Counter[str] = Counter()
        params = self._params(dataclasses.replace(settings, earlier_states=0, mtp=self._mtp))
        with contextlib.suppress(Error):  # creating the drafter will report the error
            if self._mtp:
                for name, use in measure(self.headers, self.placement, params).items():
                    needed[name] += use.kv_cache + use.compute  # the weights are the model's own
            elif self._draft:
                for name, use in measure(self._draft, self.placement.for_draft(), params).items():
                    needed[name] += sum(use)
        return needed


def read_traits(headers: Sequence[Header], placement: Placement) -> Traits | None:
    """Ask llama.cpp, because some architectures have a sliding window that is not in the GGUF header."""
    params = ffi.new("struct llama_model_params *", placement.params[0])
    params.no_alloc, params.load_mode = True, lib.LLAMA_LOAD_MODE_NONE
    paths, stop = c_paths(headers), StopFlag()
    if not (raw := lib.lb_model_load(paths, len(paths), params[0], stop.raw)):
        return None
    try:
        return Traits.of(raw)
    finally:
        lib.llama_model_free(raw)


def report(name: str, placement: Placement, layers: Sequence[str], n_ctx: int) -> None:
    """Warn if part of the model stayed in RAM, since it will be slower than the user expects."""
    moved = [f"{layers.count('cpu')} of its {len(layers)} layers"] if "cpu" in layers else []
    if placement.has_experts_in_ram:
        moved.append("some of its feed-forward weights")
    if moved:
        _logger.warning(
            "%s does not fit on %s beside a context of %d tokens, so %s are in RAM. "
            "For more speed, lower n_ctx, use kv_type='q8_0' or choose a smaller quantization.",
            name,
            ", ".join(placement.gpus),
            n_ctx,
            " and ".join(moved),
        )
