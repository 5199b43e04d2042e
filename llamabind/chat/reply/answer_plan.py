"""The form of a request's answer. It is decided once, in `prepare/answer.py`, and only read here."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from llamabind.backend.template import Format
from llamabind.chat.reply.bare_values import OtherTypes
from llamabind.samplers import Step


class GrammarScope(enum.Enum):
    """The part of a reply that the sampler's grammars describe."""

    ANSWER = enum.auto()
    CALLS = enum.auto()  # tool calls, which can begin within the tag or the opening before them
    WHOLE_REPLY = enum.auto()  # the reasoning too


@dataclass(frozen=True)
class ReasoningPlan:
    """Reasoning between these tags may come before the answer."""

    start: str
    ends: tuple[str, ...]
    call_tags: tuple[str, ...]  # these end it too, but only if a call follows
    is_open: bool  # whether the prompt has begun it
    required: bool
    budget: int | None  # in tokens
    allows_gap: bool  # whether white space may come between it and a constrained answer


@dataclass(frozen=True)
class AnswerPlan:
    """What constrains an answer, and how its text is taken apart."""

    constrained: bool = False  # whether the answer's first token already is
    grammars: tuple[Step, ...] = ()
    grammar_scope: GrammarScope = GrammarScope.ANSWER
    opening: str = ""  # the end of the prompt, which a grammar may start within
    reasoning: ReasoningPlan | None = None
    markup: Format | None = None  # for a reply that upstream's parser must read
    plain_calls: Format | None = None  # for calls that are written within the answer's text
    may_call: bool = False  # whether calls, in the sampler's grammar, may take the schema's place
    other_types: Mapping[str, OtherTypes] = field(default_factory=dict)  # for each tool
    stops: tuple[str, ...] = ()  # the format's own, for a reply with no markup
