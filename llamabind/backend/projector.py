"""A model's multimodal projector (mmproj), which is loaded when it is first needed."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.backend.placement import Placement
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.files import ollama
from llamabind.files.header import Header, fingerprint, read_header
from llamabind.files.identity import Identity
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import cancellable
from llamabind.runtime import native
from llamabind.runtime.lifetime import Lifetime
from llamabind.runtime.threads import when_free


class MediaEncoder(NamedTuple):
    """A loaded projector."""

    raw: Any
    fingerprint: str  # covers everything that affects an image's embeddings
    max_image_tokens: int | None = None  # the user's limit, which only some projectors can scale to
    # Opens the same projector with another limit.
    with_limit: Callable[[int], "MediaEncoder"] | None = None


def _params(placement: Placement, limit: int | None = None) -> Any:
    params = lib.mtmd_context_params_default()
    params.image_max_tokens = limit or params.image_max_tokens
    params.use_gpu = bool(placement.gpus)
    params.device = next(iter(placement.gpus.values()), ffi.NULL)
    params.print_timings = params.warmup = False
    return params


def needs(path: Path, placement: Placement, limit: int | None = None) -> Any:
    """Measure a projector without loading it. Returns an `lb_projector_needs`."""
    return lib.lb_projector_measure(os.fsencode(path), _params(placement, limit))


class Projector:
    """Finds and loads the projector on first use. The model's `life` frees it.

    mtmd fixes the thread count and the image size at load time, so engines share it only if those match.
    """

    def __init__(
        self, life: Lifetime, model: Any, placement: Placement, find: Callable[[], Path | None]
    ) -> None:
        self._life, self._model, self._placement = life, model, placement
        self.find = cancellable(find)
        self._lock = threading.Lock()
        self._header: Header | None = None
        self._tokens_at_once = 0
        self.loaded: dict[tuple[int, int | None], MediaEncoder] = {}

    def open(self, threads: int, n_ubatch: int, max_image_tokens: int | None) -> MediaEncoder:
        """The encoder for a context of these sizes. Callers keep the model alive."""
        with when_free(self._lock):
            header = self._header = self._header or self._read()
            if self._placement.gpus:  # there, threads matter little and a second copy is expensive
                threads = next((first for first, _ in self.loaded), threads)
            # If the model must see an image in one micro-batch, scale the image down to fit.
            limit = max_image_tokens
            if self._tokens_at_once and (limit or self._tokens_at_once) > n_ubatch:
                limit = n_ubatch
            if (threads, limit) not in self.loaded:
                with ollama.explaining(header):
                    self.loaded[threads, limit] = self._load(header, threads, limit)
            return self.loaded[threads, limit]._replace(
                max_image_tokens=max_image_tokens,
                with_limit=functools.partial(self.open, threads, n_ubatch),
            )

    def _read(self) -> Header:
        if (path := self.find()) is None:
            raise InvalidInputError(
                "There is no projector that clearly belongs to this model, so it cannot take images or "
                "audio. Load a multimodal model, and pass its mmproj file as projector=."
            )
        header = read_header(path)
        refuse_unfinished(header)
        self._tokens_at_once = needs(path, self._placement).tokens_at_once
        return header

    def _load(self, header: Header, threads: int, limit: int | None) -> MediaEncoder:
        params, identity = _params(self._placement, limit), Identity([header])
        name = f"{fingerprint([header])} {identity.digest} {identity.metadata}"
        params.n_threads = threads
        if limit:
            name += f" in {limit} tokens"
            # mtmd enlarges small images, rounding up, and refuses a limit that is below their size.
            if not needs(header.path, self._placement, max(1, limit * 3 // 4)).image_tokens:
                params.image_min_tokens = max(1, limit // 2)
                name += f", at least {params.image_min_tokens}"
        raw = lib.lb_projector_new(os.fsencode(header.path), self._model, params)
        if not raw:
            raise native.load_error(f"the projector {header.path}")
        self._life.on_free.append(lambda: lib.mtmd_free(raw))
        return MediaEncoder(raw, name)
