"""An engine's LoRA adapters by name, which can change while it runs."""

import functools
import threading

from llamabind.backend.adapters import AdapterChoice, AdapterFile, AdapterSet, adapter_set_of
from llamabind.engine.replies.reply import Reply
from llamabind.engine.worker import Worker
from llamabind.runtime.lifetime import Lifetime


class AdapterTable:
    """Keeps an adapter loaded while it has a name or an unfinished request uses it."""

    def __init__(self, life: Lifetime, worker: Worker, owns_model: bool) -> None:
        """A model that the user made may serve other engines, so its own table is copied."""
        self._worker, self._loaded = worker, worker.runner.weights.adapters
        self.ids = self._loaded.ids if owns_model else self._loaded.ids.copy()
        self._requests: dict[Reply, AdapterSet] = {}
        self._lock = threading.RLock()
        life.on_free.append(lambda: self._loaded.keep(self, ()))
        self._loaded.keep(self, self.ids.values())

    def bind(self, reply: Reply, choice: AdapterChoice) -> AdapterSet:
        """The adapters that these names stand for now. They stay loaded until the request ends."""
        with self._lock:
            adapter_set = self._requests[reply] = adapter_set_of(choice, self.ids)
        reply.watch(functools.partial(self._release, reply))
        return adapter_set

    def bind_saved(self, reply: Reply, adapter_set: AdapterSet) -> bool:
        """As `bind`, for the adapters of a saved prefix. Returns whether the engine has them."""
        with self._lock:
            names = {key: name for name, key in self.ids.items()}
            if has_all := all(key in names for key, _ in adapter_set):
                self.bind(reply, {names[key]: scale for key, scale in adapter_set})
        return has_all

    def _release(self, reply: Reply) -> None:
        with self._lock:
            if any(key not in self.ids.values() for key, _ in self._requests.pop(reply, ())):
                self._worker.post(self._free_unused)

    # On the worker's thread, between two steps.

    def change(self, name: str, file: AdapterFile | None) -> None:
        """Load an adapter under this name, or unload the name if `file` is None."""
        if file:
            self._loaded.load(self, file)
        with self._lock:
            if file:
                self.ids[name] = file.key
            else:
                del self.ids[name]
        self._free_unused()

    def _free_unused(self) -> None:
        with self._lock:
            keys = {key for adapter_set in list(self._requests.values()) for key, _ in adapter_set}
            keys.update(self.ids.values())
        if any(key not in keys for key, _ in self._worker.runner.adapter_set):
            self._worker.runner.adapt(())
        self._loaded.keep(self, keys)
