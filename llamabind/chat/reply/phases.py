"""Tracks where a reply's reasoning begins and ends, which decides what tokens may come next.

No other module of ours looks for the reasoning tags. A reply goes through its phases in order, and may start in any
of them. Constraints apply to the answer, and not to the reasoning.
"""

import enum
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from llamabind.backend.chain import Chain
from llamabind.backend.template import Format
from llamabind.backend.vocab import Vocab
from llamabind.chat.reply.answer_plan import AnswerPlan, GrammarScope
from llamabind.chat.reply.call_watch import CallWatch, tags_of
from llamabind.text import StopFilter, utf8_decoder

_MAX_GAP = 2  # whitespace tokens between the reasoning and a constrained answer
_MAX_OVERLAP = 16  # how many tokens before the answer a tool-call grammar may start
_MAX_CHARACTER = 3  # tokens past a budget, to finish a character


class Phase(enum.Enum):
    """The part of a reply that the next token belongs to."""

    OPENING = enum.auto()  # reasoning may still begin
    REASONING = enum.auto()
    GAP = enum.auto()
    ANSWER = enum.auto()


class Branch(enum.Enum):
    """Which way an answer went, when it could either call tools or follow a schema."""

    EITHER = enum.auto()
    CALLS = enum.auto()
    SCHEMA = enum.auto()


class Place(NamedTuple):
    """The phase that a token fell in, and the text that it adds to the reasoning."""

    phase: Phase
    reasoning: str = ""
    branch: Branch | None = None
    # Tool-call tags, one of which has just turned out to be ordinary text.
    mentioned: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()  # tool-call tags, one of which may still start a call


class Reasoning(enum.Enum):
    """The state of the reasoning at the end of the prompt."""

    OPEN = enum.auto()
    CLOSED = enum.auto()
    OPTIONAL = enum.auto()
    UNKNOWN = enum.auto()  # the format has no reasoning tags


def reasoning_after_prompt(form: Format) -> Reasoning:
    if not form.think_ends:
        return Reasoning.UNKNOWN
    end = max(form.opening.rfind(tag) for tag in form.think_ends)
    if form.think_start and form.opening.rfind(form.think_start) > end:
        return Reasoning.OPEN
    if not form.think_start and end < 0:  # with no start tag, a reply begins in its reasoning
        return Reasoning.OPEN
    return Reasoning.CLOSED if end >= 0 else Reasoning.OPTIONAL


def example_reply(form: Format, answer: str) -> str:
    """Build a reply that reasons, if the prompt allows that, and then gives this answer."""
    state = reasoning_after_prompt(form)
    if state is Reasoning.OPEN:
        return "r" + form.think_ends[0] + answer
    if state is Reasoning.OPTIONAL:
        return form.think_start + "r" + form.think_ends[0] + answer
    return answer


class Matcher(Protocol):
    """A request's position in a schema or a regular expression."""

    @property
    def complete(self) -> bool: ...
    def compute_masks(self, matchers: Sequence[Any]) -> None: ...
    def mask(self) -> bytes: ...
    def accept(self, token: int) -> None: ...
    def forced(self) -> list[int]: ...


class Phases:
    """The state machine for one reply. The tokens in `forced` must be generated next."""

    def __init__(
        self, plan: AnswerPlan, vocab: Vocab, chain: Chain, matcher: Matcher | None
    ) -> None:
        self._plan, self._vocab, self._chain, self._matcher = plan, vocab, chain, matcher
        self.phase = Phase.ANSWER
        self.forced: deque[int] = deque()
        self._decoder = utf8_decoder()
        self._opening_text = ""  # what the reply began with, while that may be the start tag
        self._has_reasoned = False  # whether the reasoning has had more than white space
        self._start, self._ends = "", StopFilter(())
        self._call_tags: tuple[str, ...] = ()
        self._possible_call = ""  # a call tag and the whitespace after it, until more arrives
        self._start_tokens: list[int] = []
        self._end_tokens: list[int] = []
        self._budget: int | None = None
        self._gap = 0  # whitespace tokens that the gap may still take
        self._branch = Branch.EITHER if plan.may_call else None
        self._for_calls = self._for_schema = 0  # bit masks of the tokens that each last allowed
        self._schema_has_begun = False
        form = plan.plain_calls or plan.markup
        tags = tags_of(form) if form and plan.grammars and not plan.constrained else ()
        self._watch = CallWatch(tags, chain) if tags else None

        if reasoning := plan.reasoning:
            self.phase = Phase.REASONING if reasoning.is_open else Phase.OPENING
            self._start, self._ends = (
                reasoning.start,
                StopFilter(reasoning.ends + reasoning.call_tags),
            )
            self._call_tags = reasoning.call_tags
            self._start_tokens = self._tokens_of(reasoning.start)
            self._end_tokens = self._tokens_of(reasoning.ends[0])
            self._budget = reasoning.budget
            if reasoning.allows_gap and plan.constrained:
                self._gap = _MAX_GAP
            if reasoning.required and not reasoning.is_open:
                self.forced += self._start_tokens
        if plan.grammar_scope is GrammarScope.WHOLE_REPLY:
            chain.accept(self._tokens_of(plan.opening), others=False)
        elif self.phase is Phase.ANSWER:
            self._enter_answer(plan.opening)
        self.look_ahead()

    @property
    def grammar_applies(self) -> bool:
        """Whether the sampler's grammars apply to the next token."""
        if self._branch:
            return self._branch is Branch.CALLS
        if self._watch and self._watch.is_free and self.phase is not Phase.REASONING:
            return False
        if self._plan.grammar_scope is GrammarScope.WHOLE_REPLY or self.phase is Phase.ANSWER:
            return True
        # An answer that is not constrained may turn out to have begun already.
        return not self._plan.constrained and self.phase is not Phase.REASONING

    @property
    def undecided(self) -> bool:
        """Whether `decide` must be called with the model's most likely token before sampling."""
        in_between = self.phase in (Phase.OPENING, Phase.GAP)
        return self._plan.constrained and in_between and not self.forced

    @property
    def complete(self) -> bool:
        return self._matcher is not None and self._matcher.complete

    @property
    def answer_is_owed(self) -> bool:
        """Whether a constrained answer is still to come, so the reply may not end here."""
        return self._plan.constrained and self.phase is Phase.REASONING

    @property
    def masking(self) -> Matcher | None:
        """The matcher that masks the next token, if one does."""
        return self._matcher if self.phase is Phase.ANSWER and not self.forced else None

    def mask(self) -> bytes | None:
        if not (matcher := self.masking):
            return None
        mask = matcher.mask()
        if self._branch is not Branch.EITHER:
            return mask
        endings = sum(1 << token for token in set(self._vocab.endings))
        self._for_calls = self._chain.allowed() & ~endings
        self._for_schema = int.from_bytes(mask, "little")
        return (self._for_calls | self._for_schema).to_bytes(len(mask), "little")

    def decide(self, likeliest: int) -> None:
        """Let the model start reasoning or write whitespace if it prefers to. Otherwise start the answer."""
        if self.phase is Phase.OPENING and [likeliest] == self._start_tokens[:1]:
            self.forced += self._start_tokens
        elif self.phase is Phase.GAP and self._vocab.piece(likeliest).isspace():
            self.forced.append(likeliest)
        else:
            self._enter_answer(self._plan.opening if self.phase is Phase.OPENING else "")
            self.look_ahead()

    def end_reasoning(self) -> None:
        self.forced += self._end_tokens

    def advance(self, token: int) -> Place:
        """Accept a token other than an end-of-generation token. Call `look_ahead` next."""
        phase = self.phase
        if phase is Phase.REASONING:
            return self._reason(token)
        if phase is Phase.OPENING:
            self._open(self._text_of(token))
        elif phase is Phase.GAP:
            self._gap -= 1
            if not self._gap:
                self.phase = Phase.ANSWER
        elif self._branch is Branch.EITHER:
            self._follow_both(token)
        elif self._matcher:
            self._matcher.accept(token)
        if not (watch := self._watch):
            return Place(phase, branch=self._branch)
        mentioned = watch.tags if watch.advance(token, self._vocab.piece(token, True)) else ()
        if watch.has_call:
            self._watch = None
        return Place(phase, mentioned=mentioned, pending=watch.tags if watch.pending else ())

    def _follow_both(self, token: int) -> None:
        """Advance both the tool-call grammar and the schema. The first token that only one allows picks the branch."""
        assert self._matcher
        if self._for_calls >> token & 1:
            self._chain.accept([token], others=False)
        else:
            self._branch = Branch.SCHEMA
        if self._for_schema >> token & 1:
            self._matcher.accept(token)
            self._schema_has_begun = True
        elif self._schema_has_begun or not self._vocab.piece(token, True).isspace():
            self._branch, self._matcher = Branch.CALLS, None

    def look_ahead(self) -> None:
        """Find the tokens that must come next."""
        if self.forced:
            return
        if self.phase is Phase.ANSWER and self._matcher and self._branch is not Branch.EITHER:
            self.forced += self._matcher.forced()
        elif self.phase is Phase.REASONING and self._budget is not None:
            within_a_character = bool(self._decoder.getstate()[0])
            if self._budget <= (-_MAX_CHARACTER if within_a_character else 0):
                self.end_reasoning()

    def held_reasoning(self) -> str:
        """At the end of the reply, return the text that was held back as the possible start of a tag."""
        return self._possible_call + self._ends.flush()

    def _open(self, text: str) -> None:
        self._opening_text = (self._opening_text + text).lstrip()
        if self._opening_text.startswith(self._start):
            self.phase = Phase.REASONING
        elif not self._start.startswith(self._opening_text) and not self.forced:
            self.phase = Phase.ANSWER

    def _reason(self, token: int) -> Place:
        text, mention = self._text_of(token), ""
        if self._budget is not None:
            self._budget -= 1
        if self._possible_call:
            if not self._chain.try_grammars([token]):
                mention, self._possible_call = self._possible_call, ""
            elif text.isspace():
                self._possible_call += text
                return Place(Phase.REASONING)
            else:
                self._possible_call, self.phase, self._watch = "", Phase.ANSWER, None
                self.forced.clear()
                if self._branch:
                    self._branch, self._matcher = Branch.CALLS, None
                return Place(Phase.ANSWER, branch=self._branch)
        reasoning = mention + self._ends.feed(text)
        if (tag := self._ends.found) in self._call_tags:
            assert tag
            written = tag + self._ends.resume()
            is_watched = self._plan.grammar_scope is GrammarScope.CALLS
            if is_watched and self._chain.try_grammars(self._tokens_of(written)):
                self._possible_call = written
            else:
                reasoning, mention = reasoning + written, written
        elif tag is not None:
            self.forced.clear()
            if self._gap:
                self.phase = Phase.GAP
            else:
                self._enter_answer(tag)
        if not self._has_reasoned:
            reasoning = reasoning.lstrip()
            self._has_reasoned = bool(reasoning)
        return Place(Phase.REASONING, reasoning, mentioned=self._call_tags if mention else ())

    def _enter_answer(self, before: str) -> None:
        """Start the answer. A tool-call grammar is first fed the longest suffix of `before` that it accepts."""
        self.phase = Phase.ANSWER
        if self._plan.grammar_scope is not GrammarScope.CALLS or not before:
            return
        tokens = self._tokens_of(before)[-_MAX_OVERLAP:]
        for start in range(len(tokens)):
            if self._chain.try_grammars(tokens[start:]):
                return

    def _text_of(self, token: int) -> str:
        return self._decoder.decode(self._vocab.piece(token, True))

    def _tokens_of(self, text: str) -> list[int]:
        tokens = self._vocab.tokenize(text, False, True)
        if len(tokens) > 1 and self._vocab.piece(tokens[0], True).isspace():
            return tokens[1:]  # SentencePiece puts a space in front
        return tokens
