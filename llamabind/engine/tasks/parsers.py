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
from llamabind.engine.tasks.phases import Phase, Place
from llamabind.engine.tasks.plan import AnswerPlan
from llamabind.errors import NativeError
from llamabind.text import StopFilter, utf8_decoder

# Upstream parses the whole reply each time, so a parse waits this many times its last cost.
_PATIENCE = 50


class Delta(NamedTuple):
    """What a reply has gained."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class Parser(Protocol):
    """Takes a reply apart as it grows."""

    @property
    def ended(self) -> bool:
        """Whether the text has reached one of the format's own stop strings."""

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        """Without `eager`, nobody is waiting, and output may be held until the end."""

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        """The rest. A reply that is not `whole` was cut short."""


def parser_for(plan: AnswerPlan, vocab: Vocab, one_call: bool) -> Parser:
    if plan.markup:
        return MarkupParser(vocab, plan.markup, one_call)
    return PlainParser(vocab, special=plan.constrained, stops=plan.stops)


class PlainParser:
    """For replies that have no markup but the reasoning's tags, which `Phases` has dealt with."""

    def __init__(self, vocab: Vocab, *, special: bool, stops: Sequence[str]) -> None:
        self._vocab, self._special = vocab, special
        self._decoder, self._stops = utf8_decoder(), StopFilter(stops)

    @property
    def ended(self) -> bool:
        return self._stops.found is not None

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        if place.phase is not Phase.ANSWER:
            return Delta(reasoning=place.reasoning)
        piece = self._vocab.piece(token, self._special)
        return Delta(self._stops.feed(self._decoder.decode(piece)))

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        text = self._stops.feed(self._decoder.decode(b"", True))
        return Delta(text + self._stops.flush(), held_reasoning)


class MarkupParser:
    """For replies in a template's own format. Upstream's parser reads those whole, tags and all."""

    def __init__(self, vocab: Vocab, reply_format: Format, one_call: bool = False) -> None:
        self._vocab, self._format = vocab, reply_format
        self._preserved = set(reply_format.preserved)
        self._decoder, self._stops = utf8_decoder(), StopFilter(reply_format.stops)
        self._text, self._tokens = bytearray(), array("i")
        self._not_before = 0.0
        self._one_call = one_call  # not every grammar stops at one call
        self._enough = False  # whether a second call has begun, and is not wanted
        self._sent = self._parse(True)  # a continued message is not sent again

    @property
    def ended(self) -> bool:
        return self._stops.found is not None or self._enough

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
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

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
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

    def _delta(self, parsed: Parsed, final: bool) -> Delta:
        """What a parse has beyond what was sent."""
        sent = self._sent
        calls = self._call_deltas(parsed, final)
        text = self._addition(sent.content, parsed.content, final)
        reasoning = self._addition(sent.reasoning, parsed.reasoning, final)
        self._sent = Parsed(sent.content + text, sent.reasoning + reasoning, sent.calls)
        return Delta(text, reasoning, calls)

    def _call_deltas(self, parsed: Parsed, final: bool) -> tuple[ToolCallDelta, ...]:
        sent, deltas = self._sent.calls, []
        for index, (call_id, name, arguments) in enumerate(parsed.calls):
            self._enough = self._one_call and index > 0
            if not name or self._enough:
                break
            is_new = index == len(sent)
            if is_new:
                sent.append((call_id or _new_call_id(), name, ""))
            call_id, name, old = sent[index]
            if not arguments and (final or index + 1 < len(parsed.calls)):
                arguments = "{}"  # the call is over, and has none
            more = self._addition(old, arguments, final)
            sent[index] = call_id, name, old + more
            if more or is_new:
                deltas.append(ToolCallDelta(index, call_id, name, more))
        return tuple(deltas)

    def _addition(self, old: str, new: str, final: bool) -> str:
        # The parser may trim white space that it has already given out.
        if final and not new.startswith(old.rstrip()):
            raise NativeError(
                f"The model's reply does not keep to its format: {bytes(self._text[-200:])!r}."
            )
        return new[len(old) :] if new.startswith(old) else ""


def _new_call_id() -> str:
    """Some templates insist on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
