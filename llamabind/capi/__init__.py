"""llama.cpp's C API under its own names, unguarded: a wrong call can end the process.

The libraries load on the first use of `lib`. Names that begin with `lb_` or `LB_` are private.
"""

from typing import Any

from llamabind.capi import _loader

__all__ = ["ffi", "lib"]


class _Library:
    """One namespace over several libraries, since Windows does not search dependencies."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            for library in _loader.load():
                try:
                    value = getattr(library, name)
                except (AttributeError, ffi.error):
                    continue
                setattr(self, name, value)
                return value
        raise AttributeError(f"llama.cpp has no function or constant {name!r}")

    def __dir__(self) -> list[str]:
        return dir(_loader.load()[0])


ffi: Any = _loader.ffi
lib: Any = _Library()
