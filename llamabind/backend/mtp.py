"""A model's multi-token prediction (MTP) layers, which run in a context of their own."""

import logging
from collections.abc import Sequence

from llamabind.backend.runner import Runner, Span, packed
from llamabind.capi._library import ffi, lib
from llamabind.errors import NativeError
from llamabind.runtime import native
from llamabind.runtime.lifetime import Lifetime


class MtpLayers:
    """Wraps llama.cpp's MTP driver. `own` is the MTP layers' context, and `target` is the model's."""

    def __init__(self, life: Lifetime, target: Runner, own: Runner, longest: int) -> None:
        self._raw = raw = lib.lb_mtp_new(target.context, own.context, longest)
        if not raw:
            raise NativeError(f"Could not start the MTP layers: {native.reason()}")
        life.on_free.append(lambda: lib.lb_mtp_free(raw))

    def follow(self, spans: Sequence[Span]) -> bool:
        """Run the MTP layers over the model's last step. Returns whether that succeeded."""
        worked: bool = lib.lb_mtp_follow(self._raw, *packed(spans)) == lib.LB_OK
        native.sync_logs(logging.DEBUG)
        return worked

    def draft(self, seq: int, pos: int, last: int, length: int) -> list[int]:
        """Draft up to `length` tokens that follow `last`, which has not been evaluated yet."""
        tokens = ffi.new("llama_token[]", length)
        count = lib.lb_mtp_draft(self._raw, seq, pos, last, tokens, length)
        native.sync_logs(logging.DEBUG)
        return list(ffi.unpack(tokens, count))

    def accept(self, seq: int, count: int) -> None:
        lib.lb_mtp_accept(self._raw, seq, count)
