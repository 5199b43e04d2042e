"""Text and tokens for a loaded model. Callers keep the model alive."""

import functools
from typing import Any

from llamabind import checks
from llamabind.capi import ffi, lib
from llamabind.runtime import native


class Vocab:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.raw = lib.llama_model_get_vocab(model)
        self.size: int = lib.llama_vocab_n_tokens(self.raw)
        self.has_text: bool = lib.llama_vocab_type(self.raw) != lib.LLAMA_VOCAB_TYPE_NONE
        self._pieces: dict[tuple[int, bool], bytes] = {}
        self._endings: dict[int, bool] = {}

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        data = checks.utf8("The text", text)
        count = -(len(data) + 8)
        while count < 0:  # a negative count is the room needed
            tokens = ffi.new("llama_token[]", -count)
            count = lib.lb_tokenize(
                self._model, data, len(data), tokens, len(tokens), add_special, parse_special
            )
        if not count:
            native.check(lib.lb_error_status(), "tokenize")
        return list(ffi.unpack(tokens, count))

    def detokenize(self, tokens: list[int], special: bool) -> str:
        size = -(8 * len(tokens) + 8)
        while size < 0:
            text = ffi.new("char[]", -size)
            size = lib.lb_detokenize(self._model, tokens, len(tokens), text, len(text), special)
        if not size:
            native.check(lib.lb_error_status(), "detokenize")
        return str(ffi.unpack(text, size).decode(errors="replace"))

    def piece(self, token: int, special: bool = False) -> bytes:
        """The bytes of a valid token, which may be part of a character."""
        if (token, special) not in self._pieces:
            size = -64 if self.has_text else 0
            text = ffi.new("char[]", 0)
            while size < 0:
                text = ffi.new("char[]", -size)
                size = lib.llama_token_to_piece(self.raw, token, text, len(text), 0, special)
            self._pieces[token, special] = ffi.unpack(text, size)
        return self._pieces[token, special]

    def is_eog(self, token: int) -> bool:
        # Cached, since even the shortest native call gives up the GIL.
        if token not in self._endings:
            self._endings[token] = lib.llama_vocab_is_eog(self.raw, token)
        return self._endings[token]

    @functools.cached_property
    def start(self) -> list[int]:
        """What a prompt begins with: BOS, if the model wants one."""
        bos = lib.llama_vocab_bos(self.raw)
        return [bos] if lib.llama_vocab_get_add_bos(self.raw) and bos >= 0 else []
