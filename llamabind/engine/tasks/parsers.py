"""From generated tokens to deltas of text, reasoning and tool calls."""

import secrets
import string
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from llamabind.backend.template import Format, Parsed
from llamabind.backend.vocab import Vocab
from llamabind.engine.results import ToolCallDelta
from llamabind.engine.tasks.phases import Phase
from llamabind.errors import NativeError
from llamabind.text import StopFilter, utf8_decoder

# Upstream parses the whole reply each time, so a parse waits this many times its last cost.
_PATIENCE = 50


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class Reader(Protocol):
    @property
    def ended(self) -> bool:
        """Whether the text has reached one of the format's own stop strings."""

    def feed(self, token: int, phase: Phase, eager: bool) -> Delta:
        """Without `eager`, nobody is waiting, and output may be held until the end."""

    def finish(self, whole: bool) -> Delta: ...


class PlainReader:
    """For replies with no markup, or whose reasoning `Steering` has already told apart."""

    def __init__(
        self,
        vocab: Vocab,
        *,
        special: bool = False,
        stops: Sequence[str] = (),
        think_ends: Sequence[str] = (),
    ) -> None:
        self._vocab, self._special = vocab, special
        self._answer, self._stops = utf8_decoder(), StopFilter(stops)
        self._thought, self._think_ends = utf8_decoder(), StopFilter(think_ends)
        self._thinking = False

    @property
    def ended(self) -> bool:
        return self._stops.found is not None

    def feed(self, token: int, phase: Phase, eager: bool) -> Delta:
        if phase is Phase.ANSWER:
            return Delta(
                self._stops.feed(self._answer.decode(self._vocab.piece(token, self._special)))
            )
        if phase is not Phase.REASONING:
            return Delta()
        text = self._think_ends.feed(self._thought.decode(self._vocab.piece(token, True)))
        text = text if self._thinking else text.lstrip()
        self._thinking |= bool(text)
        return Delta(reasoning=text)

    def finish(self, whole: bool) -> Delta:
        text = self._stops.feed(self._answer.decode(b"", True))
        return Delta(text + self._stops.flush(), self._think_ends.flush())


class FormatReader:
    """For replies in a template's own format, through upstream's parser."""

    def __init__(self, vocab: Vocab, reply_format: Format, one_call: bool = False) -> None:
        self._vocab, self._format = vocab, reply_format
        self._preserved = set(reply_format.preserved)
        self._decoder, self._stops = utf8_decoder(), StopFilter(reply_format.stops)
        self._text, self._tokens = bytearray(), array("i")
        self._not_before = 0.0
        self._one_call, self._enough = one_call, False  # not every grammar stops at one call
        self._sent = self._parse(True)  # a continued message is not sent again

    @property
    def ended(self) -> bool:
        return self._stops.found is not None or self._enough

    def feed(self, token: int, phase: Phase, eager: bool) -> Delta:
        piece = self._vocab.piece(token, token in self._preserved)
        self._append(self._stops.feed(self._decoder.decode(piece)), piece, token)
        if not (eager or self._one_call) or (start := time.perf_counter()) < self._not_before:
            return Delta()
        spent = time.thread_time()
        try:
            return self._delta(self._parse(True), False)
        except NativeError:  # the end of the reply decides whether it is broken
            return Delta()
        finally:
            self._not_before = start + _PATIENCE * (time.thread_time() - spent)

    def finish(self, whole: bool) -> Delta:
        if self._enough:
            return Delta()
        self._append(self._stops.feed(self._decoder.decode(b"", True)) + self._stops.flush())
        if whole:
            return self._delta(self._parse(False), True)
        parsed = self._parse(True)
        try:
            # Text that was held back as the possible start of a tag belongs to the reply after all.
            final = self._parse(False)
            if not parsed.calls and not final.calls and final.content.startswith(parsed.content):
                parsed = final
        except NativeError:
            pass
        return self._delta(parsed, False)

    def _append(self, text: str, piece: bytes = b"", token: int = -1) -> None:
        start, data = len(self._text), text.encode()
        self._text += data
        self._tokens.extend([-1] * len(data))
        if piece and data.endswith(piece):
            self._tokens[start + len(data) - len(piece)] = token

    def _parse(self, partial: bool) -> Parsed:
        return self._format.parse(self._text, self._tokens, partial)

    def _delta(self, parsed: Parsed, strict: bool) -> Delta:
        def more(old: str, new: str) -> str:
            # The parser may trim white space that it has already given out.
            if strict and not new.startswith(old.rstrip()):
                raise NativeError(
                    f"The model's reply does not keep to its format: {bytes(self._text[-200:])!r}."
                )
            return new[len(old) :] if new.startswith(old) else ""

        sent, calls = self._sent, []
        for index, (call_id, name, arguments) in enumerate(parsed.calls):
            self._enough = self._one_call and index > 0
            if not name or self._enough:
                break
            if index == len(sent.calls):
                # Some templates insist on nine letters and digits.
                fresh = "".join(
                    secrets.choice(string.ascii_letters + string.digits) for _ in range(9)
                )
                sent.calls.append((call_id or fresh, name, ""))
                calls.append(ToolCallDelta(index, call_id or fresh, name, ""))
            call_id, name, old = sent.calls[index]
            if new := more(old, arguments or ("{}" if strict or parsed.calls[index + 1 :] else "")):
                sent.calls[index] = call_id, name, old + new
                calls = [call for call in calls if call.index != index]
                calls.append(ToolCallDelta(index, call_id, name, new))
        text, reasoning = more(sent.content, parsed.content), more(sent.reasoning, parsed.reasoning)
        self._sent = Parsed(sent.content + text, sent.reasoning + reasoning, sent.calls)
        return Delta(text, reasoning, tuple(calls))
