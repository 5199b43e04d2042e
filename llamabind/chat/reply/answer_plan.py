"""The plan for a request's answer. `engine/prepare/answer.py` makes it, and this package only reads it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from llamabind.backend.template import Format
from llamabind.chat.reply.bare_values import OtherTypes
from llamabind.samplers import Step


class GrammarScope(enum.Enum):
    """The part of a reply that the sampler's grammars describe."""

    ANSWER = enum.auto()
    # Tool calls. Their grammar may start inside the preceding tag or the end of the prompt.
    CALLS = enum.auto()
    WHOLE_REPLY = enum.auto()  # the reasoning too


@dataclass(frozen=True)
class ReasoningPlan:
    """Reasoning between these tags may come before the answer."""

    start: str
    ends: tuple[str, ...]
    call_tags: tuple[str, ...]  # these also end the reasoning, but only if a call follows
    is_open: bool  # whether the prompt has already opened the reasoning
    required: bool
    budget: int | None  # in tokens
    allows_gap: bool  # whether whitespace may come before a constrained answer


@dataclass(frozen=True)
class AnswerPlan:
    """What constrains an answer, and how its text is parsed."""

    constrained: bool = False  # whether the constraint applies from the first token
    grammars: tuple[Step, ...] = ()
    grammar_scope: GrammarScope = GrammarScope.ANSWER
    opening: str = ""  # the end of the prompt, which a grammar may start within
    reasoning: ReasoningPlan | None = None
    markup: Format | None = None  # set if llama.cpp's parser must read the reply
    plain_calls: Format | None = None  # for calls that are written within the answer's text
    may_call: bool = False  # whether the model may call tools instead of following the schema
    other_types: Mapping[str, OtherTypes] = field(default_factory=dict)  # for each tool
    stops: tuple[str, ...] = ()  # the format's stop strings, for a reply with no markup
