"""Escaping, which keeps the text of a message from becoming a control token.

Before rendering, we replace the text of each control token with a number that no Jinja filter changes.
After rendering, we put it back and tokenize that part of the prompt as plain text. llama.cpp also marks
which parts of a prompt came from the input. `tojson` and `join` lose those marks, so they are only a
second defence, against a template that edits the input into a control token.
"""

import bisect
import itertools
import json
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from llamabind.backend.prompt_limit import BoundedTokenizer
from llamabind.backend.stopping import StopFlag
from llamabind.backend.vocab import Vocab
from llamabind.capi._library import lib

Part = tuple[bool, str]  # whether it is input, and its text
_WINDOW = 65_536  # characters in one search, during which `re` holds the GIL


class Escaper:
    """Hides the text of control tokens from a template, and tokenizes the template's output."""

    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        control = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
        ids = (vocab.attributes & control).nonzero()[0].tolist()
        self._texts = {token: vocab.piece(token, True).decode(errors="replace") for token in ids}
        self._ids = {text: token for token, text in self._texts.items() if text}
        self._longest = max(map(len, self._ids), default=0)
        self._controls = re.compile(_longest_of(sorted(self._ids)) if self._ids else "(?!)")
        self._mark = f"7{secrets.randbelow(10**23):023}"
        self._marks = re.compile(rf"{self._mark}([0-9]{{7}})")

    def _find(self, text: str, stop: StopFlag) -> Iterator[tuple[int, int, int]]:
        """Each control token in the text, as its start, end and id."""
        end = 0
        for window in range(0, len(text), _WINDOW):
            stop.check()
            edge = window + _WINDOW
            for match in self._controls.finditer(text, max(window, end), edge + self._longest):
                if match.start() < edge:
                    end = match.end()
                    yield match.start(), end, self._ids[match[0]]

    def hide(self, value: Any, stop: StopFlag) -> Any:
        if isinstance(value, dict):
            return {self.hide(key, stop): self.hide(item, stop) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, stop) for item in value]
        if not isinstance(value, str):
            return value
        pieces, done = [], 0
        for start, end, token in self._find(value, stop):
            pieces += [value[done:start], f"{self._mark}{token:07}"]
            done = end
        return "".join(pieces) + value[done:]

    def reveal(self, text: str) -> str:
        return self._marks.sub(lambda match: self._texts.get(int(match[1]), match[0]), text)

    def placeholder(self, index: int) -> str:
        """Text that `tokenize` replaces with the tokens of attachment number `index`."""
        return f"{self._mark}9{index:06}"

    def tokenize(
        self,
        parts: list[Part],
        attached: Sequence[list[int]] = (),
        tokenizer: BoundedTokenizer | None = None,
    ) -> list[int]:
        """Tokenize a rendered prompt. Text that needs no escaping stays whole, so it splits as usual."""
        tokenizer = tokenizer or BoundedTokenizer(self._vocab, None, StopFlag())
        text, tokens, done = "".join(text for _, text in parts), [], 0
        for start, end, before, after in self._guarded(text, parts, tokenizer.stop):
            plain = self.reveal(text[start:end])
            # Some control tokens swallow the white space beside them.
            if before is not None and self._vocab.attributes[before] & lib.LLAMA_TOKEN_ATTR_RSTRIP:
                plain = plain.lstrip(" \t\n\r\v\f")
            if after is not None and self._vocab.attributes[after] & lib.LLAMA_TOKEN_ATTR_LSTRIP:
                plain = plain.rstrip(" \t\n\r\v\f")
            tokens += tokenizer.tokenize(text[done:start], True)
            for i, piece in enumerate(self._marks.split(plain)):
                tokens += attached[int(piece[1:])] if i % 2 else tokenizer.tokenize(piece, False)
            done = end
        return tokens + tokenizer.tokenize(text[done:], True)

    def _guarded(
        self, text: str, parts: list[Part], stop: StopFlag
    ) -> Iterator[tuple[int, int, int | None, int | None]]:
        """Yield each range between the template's control tokens that has a control token from the input."""
        ours, offset = [], 0  # where each of the template's own parts ends, and starts
        for is_input, part in parts:
            if part and not is_input:
                ours.append((offset + len(part), offset))
            offset += len(part)
        start, before, suspect = 0, None, False
        for left, right, token in self._find(text, stop):
            nearest = bisect.bisect_right(ours, (left, len(text)))
            if nearest == len(ours) or ours[nearest][1] >= right:
                suspect = True
                continue
            if suspect or text.find(self._mark, start, left) >= 0:
                yield start, left, before, token
            start, before, suspect = right, token, False
        if suspect or text.find(self._mark, start) >= 0:
            yield start, len(text), before, None


class ArgumentEscaper:
    """Protects the arguments of tool calls that rendering would corrupt.

    llama.cpp prints a float to six decimals, and an integer of over 64 bits as a float. We replace those,
    and values of the `as_json` types, with unique integers, and put their JSON back after rendering.
    """

    def __init__(self, as_json: tuple[type, ...] = ()) -> None:
        self._base = (7 * 10**11 + secrets.randbelow(10**11)) * 10**6
        self._as_json = as_json
        self._texts: list[str] = []

    def hide(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" not in message:
            return message
        return message | {"tool_calls": list(map(self._hide_in_call, message["tool_calls"]))}

    def _hide_in_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = {key: self._hide(value) for key, value in function["arguments"].items()}
        return call | {"function": function | {"arguments": arguments}}

    def _hide(self, value: Any) -> Any:
        is_long = isinstance(value, int) and abs(value) >= 1 << 63
        if is_long or isinstance(value, self._as_json) or (isinstance(value, float) and value):
            self._texts.append(json.dumps(value, ensure_ascii=False))
            return self._base + len(self._texts) - 1
        if isinstance(value, dict):
            return {key: self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hide, value))
        return value

    def reveal(self, text: str) -> str:
        if not self._texts:
            return text
        return re.sub(rf"{self._base // 10**6}(\d{{6}})", lambda m: self._texts[int(m[1])], text)


def _longest_of(texts: list[str], depth: int = 0) -> str:
    """A regex for the longest of some sorted texts. It is a trie, so it rejects a near match quickly."""
    if depth > 32:  # `re` compiles groups recursively
        return f"(?:{'|'.join(map(re.escape, reversed(texts)))})"
    branches = []
    for _, group in itertools.groupby(reversed(texts), key=lambda text: text[:1]):
        alike = sorted(group)
        shared = os.path.commonprefix(alike)  # noqa: RUF071, these are not paths
        rests = [text[len(shared) :] for text in alike]
        branches.append(
            re.escape(shared) + (_longest_of(rests, depth + 1) if len(alike) > 1 else "")
        )
    return f"(?:{'|'.join(branches)})"
