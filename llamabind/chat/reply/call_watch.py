"""Lets an unconstrained answer mention a tool-call tag without being forced into a call.

The grammar would force a call after the tag. So from just before the end of the tag, the model samples without the
grammar, until the grammar rejects a token or a call has clearly begun.
"""

import re

from llamabind.backend.chain import Chain
from llamabind.backend.template import Format
from llamabind.text import partial_start, utf8_decoder

_MAY_BE_PROSE = re.compile(r'\s*| "?\w*')  # after a tag, even if a tool's name starts this way


def tags_of(form: Format) -> tuple[str, ...]:
    """Return the tags after which the format's grammar requires a call."""
    # This grammar scans for its own tag, which llama.cpp does not report.
    if "root ::= trigger\n" in form.grammar:
        return (*(tag for tag in form.think_ends if "call" in tag), "<tool_call>")
    patterns = (pattern.replace(r"\s*", "") for pattern in form.trigger_patterns)
    literal = [re.sub(r"\\(.)", r"\1", x) for x in patterns if not re.search(r"(?<!\\)[(^$]", x)]
    return tuple(dict.fromkeys([*literal, *form.call_tags]))


class CallWatch:
    """Follows an answer until its first call."""

    def __init__(self, tags: tuple[str, ...], chain: Chain) -> None:
        self.tags, self._chain, self._decoder = tags, chain, utf8_decoder()
        self._text = ""  # the end of the text since a tag was last mentioned
        self._is_first = True  # whether only whitespace came before that text
        self.pending = False  # whether a tag has appeared that may still start a call
        self.has_call = False

    @property
    def is_free(self) -> bool:
        """Whether the next token is sampled without the grammar."""
        begun = ((len(self._text) - partial_start(self._text, tag), len(tag)) for tag in self.tags)
        return self.pending or any(2 * length > whole for length, whole in begun)

    def advance(self, token: int, piece: bytes) -> bool:
        """Accept a token, and return whether a tag has turned out to be ordinary text."""
        is_refused = self.is_free and not self._chain.try_grammars([token])
        text = self._decoder.decode(piece)
        if is_refused:
            self._text, self._is_first, self.pending = "", False, False
            return True
        self._text += text
        for tag in self.tags:
            before, found, after = self._text.partition(tag)
            if found:
                # A tag that opens the answer on its own line is a call. Small models need the grammar to finish it.
                stands_alone = self._is_first and not before.strip() and "\n" in tag + after
                self.has_call = stands_alone or not _MAY_BE_PROSE.fullmatch(after)
                self.pending = not self.has_call
                return False
        start = min(partial_start(self._text, tag) for tag in self.tags)
        self._is_first &= not self._text[:start].strip()
        self._text = self._text[start:]
        return False
