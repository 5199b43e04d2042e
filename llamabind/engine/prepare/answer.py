"""Deciding the form of a request's answer, from its options and its template's format."""

import dataclasses
import re
from collections.abc import Callable

from llamabind import samplers
from llamabind.backend.chain import FormatGrammar
from llamabind.backend.template import Format
from llamabind.backend.vocab import Vocab
from llamabind.chat.reasoning import Thinking
from llamabind.chat.reply.answer_plan import AnswerPlan, GrammarScope, ReasoningPlan
from llamabind.chat.reply.phases import (
    Phase,
    Place,
    Reasoning,
    example_reply,
    reasoning_after_prompt,
)
from llamabind.chat.reply.reply_parsers import MarkupParser
from llamabind.chat.tools import tool_parameters
from llamabind.engine.requests.options import Options
from llamabind.errors import InvalidInputError, MalformedAnswerError

_PROBE = "answer"
_CAN_REASON = (Reasoning.OPEN, Reasoning.OPTIONAL)


def plan_text(options: Options) -> AnswerPlan:
    """For a prompt with no template, where only the options constrain the answer."""
    has_grammar_step = any(isinstance(step, samplers.Grammar) for step in options.sampler or ())
    return AnswerPlan(
        constrained=bool(options.constraint) or has_grammar_step,
        grammars=(samplers.Grammar(options.grammar),) if options.grammar else (),
    )


def plan_answer(
    form: Format,
    plain_calls: Format | None,
    options: Options,
    thinking: Thinking,
    vocab: Vocab,
    with_schema: Callable[[], Format],
) -> AnswerPlan:
    """For a chat. `with_schema` renders the chat again, with the schema in the format's own grammar."""
    plan, state = plan_text(options), reasoning_after_prompt(form)
    found = _PROBE
    if (plan.constrained or thinking.wish) and (form.thinks or form.preserved):
        found = _answer_in_example(form, vocab)
    if state is Reasoning.OPTIONAL and found.startswith(form.think_start):
        # The format's parser ignores the tags, so they are only text.
        form, state, found = dataclasses.replace(form, thinks=False), Reasoning.UNKNOWN, _PROBE
    calls = plain_calls or form
    if options.tools and plan.constrained and (found != _PROBE or not calls.calls_grammar):
        # No grammar can hold both here, so tool calls keep theirs and the answer is only validated.
        plan = dataclasses.replace(plan, constrained=False)
    elif plan.constrained and found != _PROBE:
        form = calls = _format_for_hidden_answer(options, with_schema)
        plan = dataclasses.replace(plan, constrained=False)

    has_own_calls = bool(options.tools) and not plain_calls
    if has_own_calls or (not plan.constrained and (form.thinks or form.preserved)):
        plan = dataclasses.replace(plan, markup=form)
    elif not plan.constrained:
        plan = dataclasses.replace(plan, stops=tuple(form.stops))
    plan = dataclasses.replace(
        plan,
        plain_calls=plain_calls,
        may_call=bool(options.tools) and plan.constrained,
        other_types=tool_parameters.other_types(options.tools) if form.nulls else {},
    )
    plan = _with_format_grammar(plan, calls, options)
    reasoning = _reasoning(form, state, thinking, options, plan.constrained)
    return dataclasses.replace(plan, reasoning=reasoning)


def _answer_in_example(form: Format, vocab: Vocab) -> str:
    """The answer that the format's parser finds in an example reply that starts with reasoning."""
    try:
        parser = MarkupParser(vocab, form)
        for token in vocab.tokenize(example_reply(form, _PROBE), False, True):
            parser.feed(token, Place(Phase.ANSWER), eager=False)
        return parser.finish(True).text.strip()
    except MalformedAnswerError:
        return ""


def _format_for_hidden_answer(options: Options, with_schema: Callable[[], Format]) -> Format:
    """Markup comes between the reasoning and the answer, so only llama.cpp's grammar can constrain it."""
    if options.schema is None:
        raise InvalidInputError(
            "This model's format hides where the answer starts, so "
            f"{options.constraint or 'a grammar'} cannot constrain it. Use schema=."
        )
    form = with_schema()
    if not form.grammar:
        raise InvalidInputError(
            "This model's format cannot enforce a schema. Leave out the schema."
        )
    return form


def _with_format_grammar(plan: AnswerPlan, form: Format, options: Options) -> AnswerPlan:
    if (options.forced_tools or plan.may_call) and form.calls_grammar:
        grammar, scope = FormatGrammar(form.calls_grammar), GrammarScope.CALLS
        plan = dataclasses.replace(plan, constrained=True, opening=form.opening)
    elif form.trigger_patterns or form.trigger_tokens:
        grammar = FormatGrammar(form.grammar, form.trigger_patterns, form.trigger_tokens)
        scope = GrammarScope.CALLS
    elif options.tools and plan.markup and _call_tags(form):
        # This grammar watches for the tag itself, and must not see one that the reasoning mentions.
        grammar, scope = FormatGrammar(form.grammar), GrammarScope.CALLS
    elif form.grammar and plan.markup:
        grammar, scope = FormatGrammar(form.grammar), GrammarScope.WHOLE_REPLY
        plan = dataclasses.replace(plan, opening=form.opening)
    else:
        return plan
    return dataclasses.replace(plan, grammars=(*plan.grammars, grammar), grammar_scope=scope)


def _call_tags(form: Format) -> tuple[str, ...]:
    """The tags that end the reasoning by beginning a call."""
    return tuple(tag for tag in form.think_ends[1:] if re.search("call", tag, re.I))


def _reasoning(
    form: Format, state: Reasoning, thinking: Thinking, options: Options, constrained: bool
) -> ReasoningPlan | None:
    wish, required, _ = thinking
    # Without tags we can neither start reasoning nor end it, but the template's own switch may work.
    template_obeys = state is Reasoning.UNKNOWN and form.thinks and required is True
    if required and state not in _CAN_REASON and not template_obeys:
        raise InvalidInputError(
            f"This chat template cannot honour thinking={required}: it has no reasoning that can be "
            "switched on here. Leave thinking out, or see the template's own template_args."
        )
    may_begin = state is Reasoning.OPTIONAL and not (constrained and wish is False)
    if state is not Reasoning.OPEN and not may_begin:
        return None
    budget = None
    if wish is not None and wish is not True:
        budget = 0 if wish is False else wish
    call_tags = _call_tags(form)
    return ReasoningPlan(
        form.think_start,
        tuple(tag for tag in form.think_ends if tag not in call_tags),
        call_tags,
        is_open=state is Reasoning.OPEN,
        required=bool(wish),
        budget=budget,
        allows_gap=not options.tools,
    )
