"""In a free answer, a call's tag is text unless a call follows it.

The grammar would force a call behind its tag. So the model samples without the grammar from just
before the tag's end, until the grammar has refused a token or the call has clearly begun.
"""

import re

from llamabind.backend.chain import Chain
from llamabind.backend.template import Format
from llamabind.text import partial_start, utf8_decoder

_MAY_BE_PROSE = re.compile(r'\s*| "?\w*')  # behind a tag, even if a tool's name starts so


def tags_of(form: Format) -> tuple[str, ...]:
    """The texts behind which the format's grammar demands a call."""
    if "root ::= trigger\n" in form.grammar:  # it scans for its tag, which upstream does not name
        return (*(tag for tag in form.think_ends if "call" in tag), "<tool_call>")
    patterns = (pattern.replace(r"\s*", "") for pattern in form.trigger_patterns)
    literal = [re.sub(r"\\(.)", r"\1", x) for x in patterns if not re.search(r"(?<!\\)[(^$]", x)]
    return tuple(dict.fromkeys([*literal, *form.call_tags]))


class CallWatch:
    """Follows an answer until its first call."""

    def __init__(self, tags: tuple[str, ...], chain: Chain) -> None:
        self.tags, self._chain, self._decoder = tags, chain, utf8_decoder()
        self._text = ""  # since the last mention; of a long text, only the end
        self._is_first = True  # whether nothing but white space came before that
        self.pending = False  # whether it has a tag
        self.has_call = False

    @property
    def is_free(self) -> bool:
        """Whether the next token is sampled without the grammar."""
        begun = ((len(self._text) - partial_start(self._text, tag), len(tag)) for tag in self.tags)
        return self.pending or any(2 * length > whole for length, whole in begun)

    def advance(self, token: int, piece: bytes) -> bool:
        """Take a token, and return whether a tag has turned out to be text."""
        is_refused = self.is_free and not self._chain.try_grammars([token])
        text = self._decoder.decode(piece)
        if is_refused:
            self._text, self._is_first, self.pending = "", False, False
            return True
        self._text += text
        for tag in self.tags:
            before, found, behind = self._text.partition(tag)
            if found:
                # A small model that opens its answer so needs the grammar's help.
                stands_alone = self._is_first and not before.strip() and "\n" in tag + behind
                self.has_call = stands_alone or not _MAY_BE_PROSE.fullmatch(behind)
                self.pending = not self.has_call
                return False
        start = min(partial_start(self._text, tag) for tag in self.tags)
        self._is_first &= not self._text[:start].strip()
        self._text = self._text[start:]
        return False
