"""A model's encoder of images and audio, loaded when it is first needed."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamabind.backend.placement import Placement
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files.header import fingerprint, read_header
from llamabind.files.zeros import refuse_unfinished
from llamabind.runtime import host, native
from llamabind.runtime.lifetime import Lifetime


class Projector:
    """Finds and loads the projector on first use. The model's `life` frees it."""

    def __init__(
        self, life: Lifetime, model: Any, placement: Placement, find: Callable[[], Path | None]
    ) -> None:
        self._life, self._model, self._placement, self._find = life, model, placement, find
        self._lock = threading.Lock()
        self._raw: Any = None
        self.fingerprint = ""

    def open(self) -> Any:
        """The mtmd context. Callers keep the model alive."""
        with self._lock:
            self._raw = self._raw or self._load()
            return self._raw

    def _load(self) -> Any:
        if (path := self._find()) is None:
            raise InvalidInputError(
                "This model has no projector, so it takes no images or audio. "
                "Load a multimodal model, with its mmproj file as projector=."
            )
        header = read_header(path)
        refuse_unfinished(header)
        self.fingerprint = fingerprint([header])
        params = lib.mtmd_context_params_default()
        params.use_gpu = bool(self._placement.gpus)
        params.device = next(iter(self._placement.gpus.values()), ffi.NULL)
        params.n_threads, params.print_timings, params.warmup = host.default_threads(), False, False
        raw = lib.lb_projector_new(os.fsencode(path), self._model, params)
        if not raw:
            raise ModelLoadError(f"Could not load the projector {path}: {native.reason()}")
        self._life.on_free.append(lambda: lib.mtmd_free(raw))
        return raw
