"""The C API as the rest of the package uses it: no GPU is started until one is asked for."""

from collections.abc import Callable
from typing import Any

from llamabind.capi import _cooperative, _loader, _parts


class Library:
    """One namespace over several libraries, since Windows does not search dependencies."""

    def __init__(self, load: Callable[[], list[Any]]) -> None:
        self._load = load

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            for library in self._load():
                try:
                    value = getattr(library, name)
                except (AttributeError, ffi.error):
                    continue
                setattr(self, name, value)
                return value
        _parts.require_function(_loader.build_info(), name)
        raise AttributeError(f"llama.cpp has no function or constant {name!r}")

    def __dir__(self) -> list[str]:
        return dir(self._load()[0])


class _CooperativeLibrary(Library):
    """Under gevent, its long calls let other greenlets run."""

    def __getattr__(self, name: str) -> Any:
        value = _cooperative.wrap(name, getattr(_raw, name), _raw)
        setattr(self, name, value)
        return value


_raw = Library(_loader.load)
ffi: Any = _loader.ffi
lib: Any = _CooperativeLibrary(_loader.load)
