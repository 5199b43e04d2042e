"""Parses generated tokens into deltas of text, reasoning and tool calls."""

import contextlib
import itertools
import re
import secrets
import string
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from llamabind.backend.template import Format, Parsed
from llamabind.backend.vocab import Vocab
from llamabind.chat.reply.answer_plan import AnswerPlan
from llamabind.chat.reply.bare_values import OtherTypes, with_types
from llamabind.chat.reply.phases import Branch, Phase, Place
from llamabind.chat.settings import ChatSettings
from llamabind.chat.tools.calls import ToolCallDelta
from llamabind.errors import MalformedAnswerError
from llamabind.text import StopFilter, partial_start, utf8_decoder

# llama.cpp parses the whole reply each time, so the next parse waits this many times as long as the last one took.
_PARSE_INTERVAL_FACTOR = 50
_MAX_LATE_CALLS = 8  # how many tags in unclosed reasoning are tried as the start of a call
_HIDDEN = "\x00"  # in place of a tag's first character, which is ASCII


class Delta(NamedTuple):
    """What has been added to a reply since the last delta."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()


class Parser(Protocol):
    """Parses a reply incrementally."""

    @property
    def ended(self) -> bool:
        """Whether the text has reached one of the format's own stop strings."""

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        """Add a token. Without `eager`, nobody is streaming, so output may be held until the end."""

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        """Return the remaining output. `whole` is False if the reply was cut short."""


def parser_for(plan: AnswerPlan, vocab: Vocab, options: ChatSettings) -> Parser:
    def is_shown(control: str) -> bool:
        """Keep a control token's text if a stop string mentions it, or that stop string could never match."""
        named = (control in stop or control.startswith(stop) for stop in options.stop)
        return options.keep_special_tokens or any(named)

    one_call, is_literal = not options.parallel_tool_calls, plan.constrained or plan.plain_calls
    parser: Parser = PlainParser(vocab, _always if is_literal else is_shown, plan.stops)
    if plan.markup:
        parser = MarkupParser(vocab, plan.markup, one_call, plan.other_types, is_shown)
    if plan.plain_calls:
        parser = _CallsInText(parser, MarkupParser(vocab, plan.plain_calls, one_call))
    if plan.may_call:
        return _CallsOrAnswer(parser, PlainParser(vocab, _always, ()))
    return parser


def _always(control: str) -> bool:
    return True


def _piece(vocab: Vocab, token: int, is_shown: Callable[[str], bool]) -> bytes:
    """Return a token's bytes. A control token has none, unless `is_shown` accepts its text."""
    if piece := vocab.piece(token, False):
        return piece
    control = vocab.piece(token, True)
    return control if is_shown(control.decode(errors="replace")) else b""


def _joined(first: Delta, second: Delta) -> Delta:
    texts = first.text + second.text, first.reasoning + second.reasoning
    return Delta(*texts, first.calls + second.calls)


class _CallsInText:
    """Finds tool calls in the `plain_tools` format within the text that another parser produces."""

    def __init__(self, outer: Parser, calls: "MarkupParser") -> None:
        self._outer, self._calls = outer, calls

    @property
    def ended(self) -> bool:
        return self._outer.ended or self._calls.ended

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        delta = self._outer.feed(token, place, True)
        return self._calls.feed_text(delta.text, place, eager)._replace(reasoning=delta.reasoning)

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        delta = self._outer.finish(whole, held_reasoning)
        rest = _joined(self._calls.feed_text(delta.text, None, False), self._calls.finish(whole))
        return rest._replace(reasoning=delta.reasoning)


class _CallsOrAnswer:
    """Feeds two parsers, and holds their output until `Phases` knows which of them applies."""

    def __init__(self, calls: Parser, answer: Parser) -> None:
        self._calls, self._answer = calls, answer
        self._branch = Branch.EITHER
        self._held = {Branch.CALLS: Delta(), Branch.SCHEMA: Delta()}

    @property
    def ended(self) -> bool:
        return self._branch is Branch.CALLS and self._calls.ended

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        self._branch = branch = place.branch or self._branch
        for own, parser in ((Branch.CALLS, self._calls), (Branch.SCHEMA, self._answer)):
            if branch in (own, Branch.EITHER):
                delta = parser.feed(token, place, eager and branch is own)
                self._held[own] = _joined(self._held[own], delta._replace(reasoning=""))
        return Delta(reasoning=place.reasoning) if branch is Branch.EITHER else self._take(branch)

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        if self._branch is Branch.CALLS:
            return self._calls.finish(whole)._replace(reasoning="")
        return _joined(self._take(Branch.SCHEMA), self._answer.finish(whole, held_reasoning))

    def _take(self, branch: Branch) -> Delta:
        held, self._held[branch] = self._held[branch], Delta()
        return held


class PlainParser:
    """Parses replies whose only markup is the reasoning tags, which `Phases` has already handled."""

    def __init__(self, vocab: Vocab, is_shown: Callable[[str], bool], stops: Sequence[str]) -> None:
        self._vocab, self._is_shown = vocab, is_shown
        self._decoder, self._stops = utf8_decoder(), StopFilter(stops)

    @property
    def ended(self) -> bool:
        return self._stops.found is not None

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        if place.phase is not Phase.ANSWER:
            return Delta(reasoning=place.reasoning)
        piece = _piece(self._vocab, token, self._is_shown)
        return Delta(self._stops.feed(self._decoder.decode(piece)))

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        text = self._stops.feed(self._decoder.decode(b"", True))
        return Delta(text + self._stops.flush(), held_reasoning)


class MarkupParser:
    """Parses replies in a template's own format, by giving the whole text to llama.cpp's parser."""

    def __init__(
        self,
        vocab: Vocab,
        reply_format: Format,
        one_call: bool = False,
        other_types: Mapping[str, OtherTypes] | None = None,
        is_shown: Callable[[str], bool] = lambda control: False,
    ) -> None:
        self._is_shown = is_shown
        self._vocab, self._format, self._other_types = vocab, reply_format, other_types or {}
        self._preserved = set(reply_format.preserved)
        self._decoder, self._stops = utf8_decoder(), StopFilter(reply_format.stops)
        self._text, self._tokens = bytearray(), array("i")
        self._not_before = self._last_parse_seconds = 0.0
        self._mentioned: set[str] = set()  # tags that are only text, hidden from the parser
        self._pending: tuple[str, ...] = ()  # tags to hide as well if the reply ends here
        self._may_reason = False  # whether the last token was reasoning
        self._one_call = one_call  # not every grammar stops at one call
        self._has_extra_call = False  # whether a second call has begun, and is not wanted
        self._sent = self._parse(True)  # a continued message is not sent again

    @property
    def ended(self) -> bool:
        return self._stops.found is not None or self._has_extra_call

    def feed(self, token: int, place: Place, eager: bool) -> Delta:
        piece = _piece(self._vocab, token, _always if token in self._preserved else self._is_shown)
        if not piece and self._is_in_a_call():  # a control token, whose text is part of an argument
            piece = self._vocab.piece(token, True)
        self._append(self._stops.feed(self._decoder.decode(piece)), piece, token)
        self._may_reason = place.phase is Phase.REASONING
        self._note(place)
        return self._poll(eager)

    def _note(self, place: Place) -> None:
        self._pending = place.pending
        if place.mentioned:
            self._hide(place.mentioned)
            self._not_before = 0.0  # the parser of `plain_tools` calls must see the tag now

    def _hide(self, tags: Sequence[str]) -> None:
        """Hide these tags from llama.cpp's parser, which would end the reasoning or the text at them."""
        for tag in tags:
            while (at := self._text.find(tag.encode())) >= 0:
                self._mentioned.add(tag)
                self._text[at], self._tokens[at] = ord(_HIDDEN), -1

    def feed_text(self, text: str, place: Place | None, eager: bool) -> Delta:
        self._append(self._stops.feed(text))
        if place:
            self._note(place)
        return self._poll(eager) if text else Delta()

    def _is_in_a_call(self) -> bool:
        try:
            return bool(self._format.grammar and (self._sent.calls or self._parse(True).calls))
        except MalformedAnswerError:
            return False

    def _poll(self, eager: bool) -> Delta:
        if not (eager or self._one_call) or (start := time.perf_counter()) < self._not_before:
            return Delta()
        began = time.thread_time()
        try:
            return self._delta(self._parse(True), False)
        except MalformedAnswerError:  # only the final parse decides whether it is malformed
            return Delta()
        finally:
            # One slow parse may have run the garbage collector, and must not stall the stream.
            spent = time.thread_time() - began
            self._not_before = start + _PARSE_INTERVAL_FACTOR * min(spent, self._last_parse_seconds)
            self._last_parse_seconds = spent

    def finish(self, whole: bool, held_reasoning: str = "") -> Delta:
        if self._has_extra_call:
            return Delta()
        self._append(self._stops.feed(self._decoder.decode(b"", True)) + self._stops.flush())
        if self._may_reason:
            self._may_reason = False
            if whole and (parsed := self._calls_at_the_end()):
                return self._delta(parsed, True)
            self._hide(self._format.think_ends[1:])
        if whole:
            self._hide(self._pending)
            return self._delta(self._parse(False), True)
        parsed = self._parse(True)
        try:
            # Text that was held back as the possible start of a tag belongs to the reply after all.
            final = self._parse(False)
            if not parsed.calls and not final.calls and final.content.startswith(parsed.content):
                parsed = final
        except MalformedAnswerError:
            pass
        return self._delta(parsed, False)

    def _calls_at_the_end(self) -> Parsed | None:
        """Some models write their calls without closing their reasoning."""
        if not (tags := [re.escape(tag.encode()) for tag in self._format.call_tags]):
            return None
        end = self._format.think_ends[0].encode()
        [end_token, *more] = self._vocab.tokenize(end.decode(), False, True)
        starts = array("i", [-1 if more else end_token] + [-1] * (len(end) - 1))
        for found in itertools.islice(re.finditer(b"|".join(tags), self._text), _MAX_LATE_CALLS):
            at = found.start()
            with contextlib.suppress(MalformedAnswerError):
                parsed = self._format.parse(
                    self._text[:at] + end + self._text[at:],
                    self._tokens[:at] + starts + self._tokens[at:],
                    False,
                )
                if parsed.calls and not parsed.content.strip():
                    return self._revealed(parsed)
        return None

    def _append(self, text: str, piece: bytes = b"", token: int = -1) -> None:
        start, data = len(self._text), text.encode()
        self._text += data
        self._tokens.extend([-1] * len(data))
        if piece and data.endswith(piece):
            self._tokens[start + len(data) - len(piece)] = token

    def _parse(self, partial: bool) -> Parsed:
        parsed = self._format.parse(self._text, self._tokens, partial)
        if self._may_reason:  # what may be a call is held back
            reasoning = parsed.reasoning
            for tag in self._format.call_tags:
                reasoning = reasoning.partition(tag)[0]
                reasoning = reasoning[: partial_start(reasoning, tag)]
            parsed = parsed._replace(reasoning=reasoning)
        return self._revealed(parsed)

    def _revealed(self, parsed: Parsed) -> Parsed:
        for tag in self._mentioned:
            content, reasoning = (text.replace(_HIDDEN + tag[1:], tag) for text in parsed[:2])
            parsed = Parsed(content, reasoning, parsed.calls)
        return parsed

    def _delta(self, parsed: Parsed, final: bool) -> Delta:
        """Return the part of a parse that has not been sent yet."""
        sent = self._sent
        calls = self._call_deltas(parsed, final)
        text = self._addition(sent.content, parsed.content, final)
        reasoning = self._addition(sent.reasoning, parsed.reasoning, final)
        self._sent = Parsed(sent.content + text, sent.reasoning + reasoning, sent.calls)
        return Delta(text, reasoning, calls)

    def _call_deltas(self, parsed: Parsed, final: bool) -> tuple[ToolCallDelta, ...]:
        sent, deltas = self._sent.calls, []
        for index, (call_id, name, arguments) in enumerate(parsed.calls):
            self._has_extra_call = self._one_call and index > 0
            if not name or self._has_extra_call:
                break
            is_new = index == len(sent)
            if is_new:
                sent.append((call_id or _new_call_id(), name, ""))
            call_id, name, old = sent[index]
            if not arguments and (final or index + 1 < len(parsed.calls)):
                arguments = "{}"  # the call is complete and has no arguments
            if types := self._other_types.get(name):
                arguments = with_types(arguments, types, self._format.nulls)
            more = self._addition(old, arguments, final)
            sent[index] = call_id, name, old + more
            if more or is_new:
                deltas.append(ToolCallDelta(index, call_id, name, more))
        return tuple(deltas)

    def _addition(self, old: str, new: str, final: bool) -> str:
        # The parser may trim whitespace that it has already returned.
        if final and not new.startswith(old.rstrip()):
            raise MalformedAnswerError(
                f"The model's reply does not follow its chat format: {bytes(self._text[-200:])!r}."
            )
        return new[len(old) :] if new.startswith(old) else ""


def _new_call_id() -> str:
    """Some templates insist on nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
