"""llama.cpp's C API under its own names. Nothing is checked, so a wrong call can crash the process.

The first use of `lib` loads the libraries, and starts and registers every backend. Names that begin
with `lb_` or `LB_` are private.
"""

from typing import Any

from llamabind.capi import _library, _loader

__all__ = ["ffi", "lib"]

ffi: Any = _loader.ffi
lib: Any = _library.Library(_loader.load_with_gpus)
