"""A chat request as prompt tokens and a reply format, or the reason that it cannot be one."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llamabind.backend.escaping import Escaper, Part
from llamabind.backend.media import Block, expand
from llamabind.backend.projector import Encoder
from llamabind.backend.prompt_limit import (
    QUICK,
    BoundedTokenizer,
    PromptOverLimitError,
    fewest_tokens,
)
from llamabind.backend.stopping import StopFlag
from llamabind.backend.template import Format, Template
from llamabind.backend.weights import Weights
from llamabind.chat.prompt import prompt_lower_bound, template_capabilities, truncation
from llamabind.chat.prompt.attachments import prepared
from llamabind.chat.prompt.messages import Message
from llamabind.chat.reasoning import template_arguments
from llamabind.chat.reply import call_grammars
from llamabind.chat.settings import ChatSettings
from llamabind.chat.tools import plain_tools, tool_parameters
from llamabind.errors import InvalidInputError


class Prompt(NamedTuple):
    """The tokens to evaluate and, for a chat, the format that the answer will have."""

    tokens: list[int]
    format: Format | None = None
    dropped_messages: int = 0
    media: tuple[tuple[int, Block], ...] = ()
    plain_calls: Format | None = None  # where tools are described in plain text: the calls' format


_MANY_MESSAGES = 100  # from here on, a template that is quadratic in them is slow
_KEPT_WIDTH = 8  # characters for each token of the limit, at each end of a shortened text


class Chat:
    """Makes prompts with a model's chat template, or with the one given in its place."""

    def __init__(
        self, weights: Weights, source: str | None, open_encoder: Callable[[], Encoder]
    ) -> None:
        self._weights, self._source, self._open_encoder = weights, source, open_encoder
        self._compiled: list[Template] = []  # empty until it is first needed
        self._plain: list[Template] = []  # likewise
        self._probe = template_capabilities.TemplateProbe()
        self._markup: dict[prompt_lower_bound.Turn, int | None] = {}

    def template(self, stop: StopFlag) -> Template:
        # Threads may compile it at once, but all use the first: each has an escape mark of its own.
        if not self._compiled:
            self._compiled.append(Template(self._weights, self._source, stop))
        return self._compiled[0]

    def prompt(
        self,
        messages: list[Message],
        options: ChatSettings,
        max_length: int,
        *,
        must_fit: bool = True,
        stop: StopFlag | None = None,
    ) -> Prompt:
        """With `must_fit`, a long prompt of over `max_length` tokens may raise `PromptOverLimitError`."""
        stop = stop or StopFlag()
        limit = max_length if must_fit else None
        if options.overflow == "error":
            return self._prompt_within(limit, messages, options, stop)
        reserve = max_length // 4 if options.max_tokens is None else options.max_tokens
        budget = max_length - max(1, min(reserve, max_length // 2))
        roles, texts = [m["role"] for m in messages], list(map(truncation.text_of, messages))
        sizes = truncation.measure(
            roles, list(map(len, texts)), lambda i: self._size(texts[i], budget, stop), budget
        )
        ranges = list(truncation.cuts(roles, sizes, budget, truncation.within_calls(messages)))
        if sum(sizes) <= 2 * budget or not ranges:
            ranges.insert(0, (0, 0))

        def within(limit: int | None, cut: tuple[int, int]) -> Prompt:
            kept = truncation.without(messages, *cut)
            prompt = self._prompt_within(limit, kept, options, stop)
            return prompt._replace(dropped_messages=len(messages) - len(kept))

        for cut in ranges[:-1]:
            with contextlib.suppress(PromptOverLimitError):
                if len((prompt := within(budget, cut)).tokens) <= budget:
                    return prompt
        return within(limit, ranges[-1])

    def render(
        self, messages: list[Message], options: ChatSettings, stop: StopFlag, **overrides: Any
    ) -> tuple[list[Part], Format]:
        chat, options, _ = self._fit(messages, options, stop)
        return self._render(chat, options, stop, **overrides)

    def _render(
        self, chat: list[Message], options: ChatSettings, stop: StopFlag, **overrides: Any
    ) -> tuple[list[Part], Format]:
        template = self.template(stop)
        settings: dict[str, Any] = {
            "tools": options.tools,
            "parallel": options.parallel_tool_calls,
            "stop": stop,
        }
        return template.render(chat, **settings | template_arguments(options, template) | overrides)

    def _render_whole(
        self, chat: list[Message], options: ChatSettings, stop: StopFlag
    ) -> tuple[list[Part], Format]:
        """With every argument of its past calls intact."""
        has_calls = any("tool_calls" in message for message in chat)
        garbled = self._probe.garbled(self._renderer(options, stop)) if has_calls else ()
        return self._render(chat, options, stop, garbled=garbled)

    def _renderer(self, options: ChatSettings, stop: StopFlag) -> template_capabilities.Render:
        def render(chat: list[Message], tools: template_capabilities.Tools) -> tuple[str, Format]:
            parts, form = self._render(chat, options, stop, tools=tools)
            return _text(parts), form

        return render

    def _fit(
        self, messages: list[Message], options: ChatSettings, stop: StopFlag, plain: bool = False
    ) -> tuple[list[Message], ChatSettings, bool]:
        """The chat in a shape that the template takes, its options, and whether its tools became text."""
        template = self.template(stop)
        chat = list(_with_placeholders(messages, template.escaper))
        variables, render = template_arguments(options, template), self._renderer(options, stop)
        way = self._probe.rewrite_for(chat, bool(options.tools), plain, variables, render)
        chat = way.apply(chat, options.tools, options.schema)
        return chat, dataclasses.replace(options, tools=[]) if way.plain else options, way.plain

    def _size(self, text: str, budget: int, stop: StopFlag) -> int:
        """A message's tokens, or too few if even those are twice the budget."""
        try:
            tokens = BoundedTokenizer(self._weights.vocab, 2 * budget, stop).tokenize(text, False)
        except PromptOverLimitError:
            return 2 * budget + 1
        return len(tokens) + 3  # each turn costs a few tokens of markup too

    def _prompt_within(
        self, limit: int | None, messages: list[Message], options: ChatSettings, stop: StopFlag
    ) -> Prompt:
        if limit is not None:
            self._refuse_by_turns(limit, messages, options, stop)
            self._refuse_by_long_texts(limit, messages, options, stop)
        return self._prompt(limit, messages, options, stop)

    def _refuse_by_turns(
        self, limit: int, messages: list[Message], options: ChatSettings, stop: StopFlag
    ) -> None:
        """Count, without rendering, what every template shows."""
        texts = list(prompt_lower_bound.texts_of_tools(options.tools))
        markup = 0
        long = len(messages) >= _MANY_MESSAGES or sum(len(m["content"]) for m in messages) > QUICK
        if long and self._markup_of(prompt_lower_bound.EXCHANGE, stop) is not None:
            texts += prompt_lower_bound.texts_of_messages(messages)
            for turn, count in prompt_lower_bound.count(messages).items():
                markup += count * (self._markup_of(turn, stop) or 0)
        if not long and len(texts) < _MANY_MESSAGES:
            return
        # Beside the markup, a text can split into a token less than it does alone.
        room = limit - markup + len(texts)
        if room < 0 or fewest_tokens(self._weights.vocab, texts, room, stop) > room:
            raise PromptOverLimitError

    def _markup_of(self, turn: prompt_lower_bound.Turn, stop: StopFlag) -> int | None:
        """The tokens that the template adds to such a turn. None if it drops or refuses old ones."""
        if turn not in self._markup:
            try:
                short, long = (
                    len(
                        self._prompt(
                            None, prompt_lower_bound.example(turn, n), ChatSettings(), stop
                        ).tokens
                    )
                    for n in (8, 9)
                )
            except InvalidInputError:  # the request's own rendering will say why, if it fails too
                short = long = 0
            added = long - short - len(turn)  # each text of the example is one token
            self._markup[turn] = added if added >= 0 else None
        return self._markup[turn]

    def _refuse_by_long_texts(
        self, limit: int, messages: list[Message], options: ChatSettings, stop: StopFlag
    ) -> None:
        """Only the template knows whether it shows a very long text, so try it on the text's ends."""
        given = [list(map(_without_media, messages)), options.template_args]
        shortened = _shortened(given, max(QUICK, _KEPT_WIDTH * limit))
        if shortened == given:
            return
        template = self.template(stop)
        try:
            brief = dataclasses.replace(options, template_args=shortened[1])
            parts, _ = self.render(shortened[0], brief, stop)
            tokenizer = BoundedTokenizer(self._weights.vocab, limit, stop)
            tokens = template.escaper.tokenize(parts, [], tokenizer)
        except InvalidInputError:  # perhaps because of the shortening
            return
        if len(tokens) > limit:
            raise PromptOverLimitError

    def _prompt(
        self, limit: int | None, messages: list[Message], options: ChatSettings, stop: StopFlag
    ) -> Prompt:
        chat, fitted, is_plain = self._fit(messages, options, stop)
        try:
            parts, form = self._render_whole(chat, fitted, stop)
        except InvalidInputError:
            if not fitted.tools:
                raise
            # Some templates can describe only some schemas.
            chat, fitted, is_plain = self._fit(messages, options, stop, plain=True)
            parts, form = self._render_whole(chat, fitted, stop)
        text = _text(parts)
        escaper, blocks = self.template(stop).escaper, dict[int, Block]()
        attachments = [
            attachment for message in messages for attachment in message.get("media", ())
        ]
        attached = []
        for attachment in attachments:
            stop.check()
            encoder = self._open_encoder()
            attached.append(expand(encoder, prepared(attachment), attachment.audio, blocks))
            if limit is not None and sum(map(len, attached)) > limit:
                raise PromptOverLimitError
        if any(escaper.placeholder(i) not in text for i in range(len(attached))):
            raise InvalidInputError(
                "The chat template leaves out a message with an image or audio. Move it to a user's turn."
            )
        tokenizer = BoundedTokenizer(self._weights.vocab, limit, stop)
        tokens = escaper.tokenize(parts, attached, tokenizer)
        calls = None
        if options.tools and is_plain:
            calls = self._plain_calls(options, stop)
        elif options.tools:
            form = self._with_calls(form, chat, options, stop)
        tokens = self._weights.vocab.begin(tokens)
        return Prompt(tokens, form, media=tuple(blocks.items()), plain_calls=calls)

    def _with_calls(
        self, form: Format, chat: list[Message], options: ChatSettings, stop: StopFlag
    ) -> Format:
        if not (form.calls_grammar or form.grammar):
            raise InvalidInputError(
                "This model's chat template shows neither tools nor text. Give another as chat_template=."
            )
        render = functools.partial(self._render, chat, options, stop)
        nulls = self._probe.nulls(self._renderer(options, stop))
        return dataclasses.replace(_format_of_calls(form, options, render), nulls=nulls)

    def _plain_calls(self, options: ChatSettings, stop: StopFlag) -> Format:
        if not self._plain:
            self._plain.append(Template(self._weights, plain_tools.TEMPLATE, stop))
        chat, parallel = [{"role": "user", "content": ""}], options.parallel_tool_calls
        render = functools.partial(self._plain[0].render, chat, parallel=parallel, stop=stop)
        form = _format_of_calls(None, options, render)
        # As text, even where the vocabulary has a token for the tag.
        triggers = [re.escape(plain_tools.CALL_TAG)]
        return dataclasses.replace(form, opening="", trigger_patterns=triggers, trigger_tokens=[])


def _format_of_calls(
    form: Format | None, options: ChatSettings, render: Callable[..., tuple[list[Part], Format]]
) -> Format:
    """The grammar and parser for the tools as they are. `form`, the prompt's, may already be that."""
    tools, forced = tool_parameters.with_open_objects(options.tools), options.forced_tools
    if forced:  # upstream cannot name a tool, so the others are left out
        tools = [tool for tool in tools if tool["function"]["name"] in forced]
    is_tagged = form is not None and call_grammars.has_tagged_arguments(form.grammar)
    render = functools.partial(
        render, tools=call_grammars.all_optional(tools) if is_tagged else tools, for_prompt=False
    )
    if form is None or form.has_escapes or is_tagged or tools != options.tools:
        form = render()[1]
    if forced and not form.calls_grammar:
        form = render(forced=True)[1]
    # Only a request that must call, or may, uses the grammar of calls alone.
    calls = form.calls_grammar if forced or options.schema is not None else ""
    if call_grammars.has_sorted_members(form.grammar):
        form = dataclasses.replace(
            form, parser=render(tools=call_grammars.taking_anything(tools))[1].parser
        )
    return dataclasses.replace(
        form,
        grammar=call_grammars.mend(form.grammar, tools),
        calls_grammar=call_grammars.mend(calls, tools, only_declared=True),
    )


def _shortened(value: Any, keep: int) -> Any:
    """A copy in which a long text has only `keep` characters at each end."""
    if isinstance(value, dict):
        return {_shortened(key, keep): _shortened(item, keep) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, keep) for item in value]
    if isinstance(value, str) and len(value) > 2 * keep:
        return value[:keep] + value[-keep:]
    return value


def _with_placeholders(messages: list[Message], escaper: Escaper) -> Iterator[Message]:
    count = itertools.count()
    for message in messages:
        text, pieces, done = message["content"], [], 0
        for attachment in message.get("media", ()):
            pieces += [text[done : attachment.offset], escaper.placeholder(next(count))]
            done = attachment.offset
        yield _without_media(message) | {"content": "".join(pieces) + text[done:]}


def _without_media(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "media"}


def _text(parts: list[Part]) -> str:
    return "".join(text for _, text in parts)
