"""The steps of an encoder's tokenizer that llama.cpp lacks or gets wrong."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from llamabind.backend.added_tokens import AddedToken, AddedTokens
from llamabind.backend.word_pieces import WordPieces, lowercased
from llamabind.capi._library import lib
from llamabind.errors import ModelLoadError

_CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN


class EncoderText:
    """Normalizes a text and finds its added tokens. `split_rest` tokenizes what lies between them.

    `pieces` and `attributes` are indexed by token id. Without `split_rest`, WordPiece is used.
    """

    def __init__(
        self,
        metadata: Mapping[str, Any],
        pieces: list[str],
        attributes: list[int],
        split_rest: Callable[[str], list[int]] | None,
    ) -> None:
        self._lowercase = metadata.get("llamabind.lowercase")
        self._adds_space = metadata.get("llamabind.add_prefix_space")
        self._splits_at_any_space = metadata.get("llamabind.splits_at_any_space")
        keeps_last_space = metadata.get("llamabind.keeps_last_space") and " " in pieces
        self._last_space = [pieces.index(" ")] if keeps_last_space else []
        self._normalize_rest: Callable[[str], str] = str
        added = _listed_tokens(metadata)
        if split_rest is None:
            whole = _CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED
            ids = {piece: i for i, piece in enumerate(pieces)}
            marked = (i for i, kind in enumerate(attributes) if kind & lib.LLAMA_TOKEN_ATTR_UNKNOWN)
            parts = {piece: i for piece, i in ids.items() if not attributes[i] & whole}
            words = WordPieces(metadata, parts, ids.get("[UNK]", next(marked, 0)))
            split_rest, self._normalize_rest = words.tokenize, words.normalize
            # Other converters store an added token like any other word, and drop its options.
            added = added or [
                AddedToken(i, pieces[i].removeprefix("▁"), normalized=True)
                for i, kind in enumerate(attributes)
                if kind & lib.LLAMA_TOKEN_ATTR_USER_DEFINED
            ]
        self._split_rest = split_rest
        controls = [
            AddedToken(i, pieces[i]) for i, kind in enumerate(attributes) if kind & _CONTROL
        ]
        self._added = {
            False: AddedTokens(added, self._normalize),
            True: AddedTokens(controls + added, self._normalize),
        }

    def _normalize(self, text: str) -> str:
        return self._normalize_rest(lowercased(text) if self._lowercase else text)

    def tokenize(self, text: str, parse_special: bool, continues: bool) -> list[int]:
        tokens: list[int] = []
        for part in self._added[parse_special].split(text):
            if isinstance(part, int):
                tokens.append(part)
                continue
            for run in part.split() if self._splits_at_any_space else [part]:
                tokens += self._split_rest(" " + run.removeprefix(" ") if self._adds_space else run)
            if part[-1].isspace():
                tokens += self._last_space
        return tokens


def _listed_tokens(metadata: Mapping[str, Any]) -> list[AddedToken]:
    try:
        tokens = [AddedToken(**t) for t in json.loads(metadata.get("llamabind.added_tokens", "[]"))]
        if all(isinstance(t.id, int) and isinstance(t.content, str) for t in tokens):
            return tokens
    except (TypeError, ValueError):
        pass
    raise ModelLoadError("The model's llamabind.added_tokens is damaged. Convert it again.")
