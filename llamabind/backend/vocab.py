"""Text and tokens for a loaded model. Callers keep the model alive."""

import functools
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind.backend.metaspace import Metaspace
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.runtime import native

MAX_SPECIAL_TOKENS = 40_000  # in one text; llama.cpp takes quadratic time over them
# Our converter's keys for the steps that EncoderText takes.
_ENCODER_KEYS = {
    *("llamabind.lowercase", "llamabind.added_tokens", "llamabind.add_prefix_space"),
    *("llamabind.splits_at_any_space", "llamabind.keeps_last_space"),
}


class Vocab:
    """A model's tokenizer, and what it knows of each token."""

    def __init__(self, model: Any, metadata: Mapping[str, Any]) -> None:
        self._model, self._metadata = model, metadata
        self.raw = lib.llama_model_get_vocab(model)
        self.size: int = lib.llama_vocab_n_tokens(self.raw)
        self._type: int = lib.llama_vocab_type(self.raw)
        self.has_text: bool = self._type != lib.LLAMA_VOCAB_TYPE_NONE
        self._has_word_pieces = self._type == lib.LLAMA_VOCAB_TYPE_WPM
        self._pieces: dict[tuple[int, bool], bytes] = {}
        self._endings: dict[int, bool] = {}

    def tokenize(
        self, text: str, add_special: bool, parse_special: bool, continues: bool = False
    ) -> list[int]:
        """Tokenize `text`. `continues` means that it is a later part of a prompt."""
        data = checks.utf8("The text", text)
        if len(data) > MAX_SPECIAL_TOKENS:
            self._check_specials(data, parse_special)
        if not text or not self._own_steps:
            return self._tokenize(text, add_special, parse_special)
        tokens = self._own_steps(text, parse_special, continues)
        return self.start + tokens + self.closing if add_special else tokens

    @functools.cached_property
    def _own_steps(self) -> Callable[[str, bool, bool], list[int]] | None:
        """Our own tokenizer, where llama.cpp's would differ from the original model's."""
        plain = functools.partial(self._tokenize, add_special=False, parse_special=False)
        scheme = self._metadata.get("tokenizer.ggml.metaspace.prepend_scheme")
        if self._type == lib.LLAMA_VOCAB_TYPE_SPM and scheme in ("first", "always"):
            return Metaspace(scheme, self._specials, plain).tokenize
        if not self._has_word_pieces and _ENCODER_KEYS.isdisjoint(self._metadata):
            return None
        from llamabind.backend.encoder_text import EncoderText

        pieces = [piece.decode(errors="replace") for piece in self.pieces()]
        rest = None if self._has_word_pieces else plain
        return EncoderText(self._metadata, pieces, self.attributes.tolist(), rest).tokenize

    @functools.cached_property
    def _specials(self) -> dict[bool, dict[str, int]]:
        """The tokens that are matched by their text, for each value of `parse_special`."""
        own = lib.LLAMA_TOKEN_ATTR_USER_DEFINED
        kinds = {
            False: own,
            True: own | lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN,
        }
        return {
            parse: {
                text: token
                for token in np.flatnonzero(self.attributes & kind).tolist()
                if (text := self.piece(token, True).decode(errors="replace"))
            }
            for parse, kind in kinds.items()
        }

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        if self._metadata.get("tokenizer.ggml.remove_extra_whitespaces"):
            text = text.replace("\x85", " ")  # the one space that llama.cpp's Unigram keeps
        # llama.cpp reads this key for Unigram alone.
        if self._metadata.get("tokenizer.ggml.normalizer.nfc"):
            text = unicodedata.normalize("NFC", text)
        data = text.encode()
        count = -(len(data) + 8)
        while count < 0:  # a negative count is the buffer size needed
            tokens = ffi.new("llama_token[]", -count)
            count = lib.lb_tokenize(
                self._model, data, len(data), tokens, len(tokens), add_special, parse_special
            )
        if not count:
            native.check(lib.lb_error_status(), "tokenize")
        return list(ffi.unpack(tokens, count))

    def _check_specials(self, data: bytes, parse_special: bool) -> None:
        pieces = [text.encode() for text in self._specials[parse_special]]
        found = 0
        for piece in sorted(pieces, key=len, reverse=True):
            if count := data.count(piece):
                found, data = found + count, data.replace(piece, b"\xff")
        if found > MAX_SPECIAL_TOKENS:
            raise InvalidInputError(
                f"The text has {found:,} special tokens, and the limit is {MAX_SPECIAL_TOKENS:,}. Split it."
            )

    def detokenize(self, tokens: list[int], special: bool) -> str:
        if self._has_word_pieces or not self.has_text:
            return self._tidied_text(tokens, special)
        text = b"".join(self.piece(token, special) for token in tokens).decode(errors="replace")
        return text.removeprefix(self._added_space)

    @functools.cached_property
    def _added_space(self) -> str:
        """The space that the tokenizer adds before a text, if it adds one."""
        first = self.tokenize("a", False, False)[:1]
        return " " if first and self.piece(first[0]).startswith(b" ") else ""

    def _tidied_text(self, tokens: list[int], special: bool) -> str:
        """Use llama.cpp's detokenizer, which removes spaces before punctuation even if the text had them."""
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
        return self._endings[token] or token in self.extra_endings

    @functools.cached_property
    def extra_endings(self) -> list[int]:
        """The model's end tokens that llama.cpp does not know of, because GGUF has keys for only three."""
        listed = self._metadata.get("llamabind.end_tokens")
        tokens = checks.tokens(() if listed is None else listed)
        return [t for t in tokens if t < self.size and not lib.llama_vocab_is_eog(self.raw, t)]

    def _table(self) -> tuple[Any, NDArray[np.int32]]:
        """Every token's bytes, as `lb_fields`, and every token's attributes."""
        pieces, attributes = ffi.new("lb_fields *"), np.zeros(self.size, np.int32)
        status = lib.lb_pieces(self._model, pieces, ffi.from_buffer("int32_t[]", attributes))
        native.check(status, "read the vocabulary")
        attributes[self.extra_endings] |= lib.LB_ATTR_EOG
        return pieces, attributes

    def pieces(self) -> list[bytes]:
        """Every token's bytes, with control tokens written out."""
        return native.fields(self._table()[0])

    def not_text(self) -> list[int]:
        """The control tokens, and those that end a generation."""
        kinds = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN | lib.LB_ATTR_EOG
        return list(np.flatnonzero(self.attributes & kinds).tolist())

    def tokenizer_addresses(self) -> tuple[int, int]:
        """For a native library: a function shaped like `llama_tokenize`, and its first argument."""
        return int(ffi.cast("uintptr_t", lib.lb_tokenize)), int(ffi.cast("uintptr_t", self._model))

    @functools.cached_property
    def attributes(self) -> NDArray[np.int32]:
        return self._table()[1] if self.has_text else np.zeros(self.size, np.int32)

    @functools.cached_property
    def endings(self) -> list[int]:
        return list(np.flatnonzero(self.attributes & lib.LB_ATTR_EOG).tolist())

    @functools.cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the model's makers say must never be sampled."""
        count = ffi.new("int32_t *")
        tokens = lib.llama_vocab_get_suppress_tokens(self.raw, count)
        return [tokens[i] for i in range(count[0]) if 0 <= tokens[i] < self.size]

    @property
    def infill(self) -> list[int]:
        """The fill-in-the-middle prefix, suffix and middle tokens. It is empty if the model lacks one."""
        marks = lib.llama_vocab_fim_pre, lib.llama_vocab_fim_suf, lib.llama_vocab_fim_mid
        tokens = [mark(self.raw) for mark in marks]
        return tokens if min(tokens) >= 0 else []

    def begin(self, tokens: list[int]) -> list[int]:
        """Put a BOS before the tokens, if the model uses one and they do not start with it."""
        return tokens if tokens[:1] == self.start else self.start + tokens

    @functools.cached_property
    def closing(self) -> list[int]:
        """The tokens that the tokenizer adds after a text, such as an encoder's separator."""
        return self.tokenize("", True, False)[len(self.start) :]

    @property
    def second_separator(self) -> list[int]:
        """What RoBERTa's family puts between two texts, after the first one's `closing`."""
        twice = lib.llama_vocab_get_add_eos(self.raw) and lib.llama_vocab_get_add_sep(self.raw)
        return [lib.llama_vocab_sep(self.raw)] if twice else []

    @functools.cached_property
    def start(self) -> list[int]:
        """The tokens that begin every prompt: BOS, if the model uses one."""
        bos = lib.llama_vocab_bos(self.raw)
        return [bos] if lib.llama_vocab_get_add_bos(self.raw) and bos >= 0 else []
