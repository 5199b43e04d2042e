"""A flag that tells slow work to stop, because nobody wants its result any more."""

from llamabind.capi._library import ffi
from llamabind.errors import CancelledError


class StopFlag:
    """Any thread may set it. Native code reads `raw`, and Python calls `check`."""

    def __init__(self) -> None:
        self.raw = ffi.new("int32_t *")

    def set(self) -> None:
        self.raw[0] = 1

    def clear(self) -> None:
        self.raw[0] = 0

    def check(self) -> None:
        if self.raw[0]:
            raise CancelledError("The request has ended.")
