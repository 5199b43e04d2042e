"""LoRA adapters: loaded with a model or into an engine, and chosen for each context or request."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from llamabind import checks
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files.header import Header, fingerprint, read_header
from llamabind.files.identity import Identity
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import ProgressOption
from llamabind.files.source import Source, locate
from llamabind.files.storage import stamp
from llamabind.runtime import native

T = TypeVar("T")
AdapterChoice: TypeAlias = str | Mapping[str, float] | None
# Each adapter's content key and scale. A KV cache depends on these, and not on the adapters' names.
AdapterSet: TypeAlias = tuple[tuple[str, float], ...]


def find(sources: Mapping[str, Source] | None, progress: ProgressOption) -> dict[str, Header]:
    if not isinstance(sources, Mapping | None):
        raise checks.wrong_type("adapters", sources, "a dict of name to source")
    headers = {}
    for name, source in (sources or {}).items():
        checks.c_string("An adapter's name", name)
        header = headers[name] = read_header(locate(source, None, progress).path(progress))
        if (
            header.metadata.get("adapter.type") != "lora"
            or "adapter.alora.invocation_tokens" in header.metadata
        ):
            raise ModelLoadError(
                f"{header.path} is not a plain LoRA adapter. Make one with llama.cpp's convert_lora_to_gguf.py."
            )
        refuse_unfinished(header)
    return headers


def check_choice(choice: AdapterChoice, names: Collection[str]) -> dict[str, float]:
    scales = {choice: 1.0} if isinstance(choice, str) else {} if choice is None else choice
    if not isinstance(scales, Mapping):
        raise checks.wrong_type("adapter", choice, "a name, or a dict of name to scale")
    if scales and not names:
        raise InvalidInputError(
            "The model has no adapters. Load it with adapters={'name': source}, or call load_adapter."
        )
    return {
        checks.choice("adapter", name, names): checks.number(f"The scale of {name}", scales[name])
        for name in scales
    }


class AdapterFile(NamedTuple):
    """An adapter's file, before it is loaded."""

    header: Header
    stamp: list[int]
    key: str  # identifies its content

    @classmethod
    def read(cls, header: Header) -> "AdapterFile":
        sampled = f"{fingerprint([header])}/{header.metadata.get('adapter.lora.alpha')}"
        return cls(header, stamp(header.path), f"{sampled}/{Identity([header]).digest}")

    def is_unchanged(self) -> bool:
        try:
            return stamp(self.header.path) == self.stamp
        except OSError:
            return False


class Adapters:
    """A model's loaded adapters. Each stays loaded while `ids` names it or a holder keeps it.

    Loading or freeing an adapter changes a list in the model, which llama.cpp reads without a lock
    whenever a context reserves its graphs. The model frees any remaining adapters when it is freed.
    """

    def __init__(self, model: Any, headers: Mapping[str, Header]) -> None:
        self.ids: dict[str, str] = {}  # the key of each name
        self.raw: dict[str, Any] = {}
        self._model = model
        self._kept: dict[object, set[str]] = {}
        self._lock = threading.RLock()
        self._reserving: set[int] = set()  # threads
        for name, header in headers.items():
            file = AdapterFile.read(header)
            self._load(file)
            self.ids[name] = file.key

    def reserving(self, work: Callable[[], T]) -> T:
        """Make a native call in which a context may reserve its graphs. Several can run at once."""
        me = threading.get_ident()
        try:
            with self._lock:
                self._reserving.add(me)
            return work()
        finally:
            self._reserving.discard(me)

    def load(self, holder: object, file: AdapterFile) -> None:
        """Add an adapter to those that `holder` keeps."""
        with self._lock:
            self._load(file)
            self._kept.setdefault(holder, set()).add(file.key)

    def keep(self, holder: object, keys: Iterable[str]) -> None:
        """Set which adapters `holder` keeps, and free those that nobody needs any more."""
        with self._lock:
            if not (wanted := set(keys)) <= self.raw.keys():
                raise InvalidInputError("The adapter has just been unloaded. Load it again.")
            self._kept[holder] = wanted
            if not wanted:
                del self._kept[holder]
            for key in self.raw.keys() - set(self.ids.values()).union(*self._kept.values()):
                self._wait_for_reserving()
                lib.llama_adapter_lora_free(self.raw.pop(key, ffi.NULL))

    def _load(self, file: AdapterFile) -> None:
        if file.key in self.raw:
            return
        self._wait_for_reserving()
        path = file.header.path
        if not (raw := lib.lb_adapter_load(self._model, os.fsencode(path))):
            raise native.load_error(f"the adapter {path}")
        if not file.is_unchanged():  # the key would no longer match the weights
            lib.llama_adapter_lora_free(raw)
            raise ModelLoadError(f"{path} changed while it was being loaded. Load it again.")
        self.raw[file.key] = raw

    def _wait_for_reserving(self) -> None:
        while self._reserving - {threading.get_ident()}:
            time.sleep(0.001)

    def resolve(self, saved: AdapterSet) -> AdapterSet:
        """Map a saved set of adapters to the loaded keys. Keys from earlier releases lack the final digest."""
        ids = {key.rpartition("/")[0]: key for key in list(self.raw)}
        return tuple(sorted((ids.get(key, key), scale) for key, scale in saved))

    def adapter_set(self, choice: AdapterChoice) -> AdapterSet:
        return adapter_set_of(choice, self.ids.copy())


def adapter_set_of(choice: AdapterChoice, ids: Mapping[str, str]) -> AdapterSet:
    totals: dict[str, float] = {}
    for name, scale in check_choice(choice, ids).items():
        totals[ids[name]] = totals.get(ids[name], 0) + scale
    return tuple(sorted((key, scale) for key, scale in totals.items() if scale))
