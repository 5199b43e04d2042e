"""Renders a chat request into prompt tokens and a reply format."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llamabind.backend.escaping import Escaper, Part
from llamabind.backend.media import Block, expand
from llamabind.backend.projector import MediaEncoder
from llamabind.backend.prompt_limit import QUICK, BoundedTokenizer, PromptOverLimitError
from llamabind.backend.stopping import StopFlag
from llamabind.backend.template import Format, Template
from llamabind.backend.weights import Weights
from llamabind.chat.prompt import excerpts, template_capabilities, truncation
from llamabind.chat.prompt.attachments import MAX_COUNT, prepared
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
    # The format of tool calls, if the tools are described in plain text.
    plain_calls: Format | None = None


class Chat:
    """Builds prompts with the model's chat template, or with the one that overrides it."""

    def __init__(
        self, weights: Weights, source: str | None, open_encoder: Callable[[], MediaEncoder]
    ) -> None:
        self._weights, self._source, self._open_encoder = weights, source, open_encoder
        self._compiled: list[Template] = []  # empty until it is first needed
        self._plain: list[Template] = []  # likewise
        self._probe = template_capabilities.TemplateProbe()

    def template(self, stop: StopFlag) -> Template:
        # Several threads may compile it at once. All must use the first result, because each has its own escape
        # marker.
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
        """Build the prompt. With `must_fit`, one far over `max_length` tokens may raise `PromptOverLimitError`."""
        stop = stop or StopFlag()
        limit = max_length if must_fit else None
        if options.overflow == "error":
            return self._prompt(limit, messages, options, stop)
        reserve = max_length // 4 if options.max_tokens is None else options.max_tokens
        budget = max_length - max(1, min(reserve, max_length // 2))

        @functools.cache
        def within(limit: int | None, cut: tuple[int, int]) -> Prompt:
            kept = truncation.without(messages, *cut)
            prompt = self._prompt(limit, kept, options, stop)
            return prompt._replace(dropped_messages=len(messages) - len(kept))

        @functools.cache
        def length(cut: tuple[int, int]) -> int:
            return _count(lambda: within(budget, cut).tokens, budget)

        def size(text: str) -> int:
            tokenizer = BoundedTokenizer(self._weights.vocab, 2 * budget, stop)
            return _count(lambda: tokenizer.tokenize(text, False), 2 * budget)

        cut = truncation.choose(messages, budget, size, length)
        return within(budget if length(cut) <= budget else limit, cut)

    def render(
        self, messages: list[Message], options: ChatSettings, stop: StopFlag, **overrides: Any
    ) -> tuple[list[Part], Format]:
        chat, options = self._fit(messages, options, stop)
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

    def _renderer(self, options: ChatSettings, stop: StopFlag) -> template_capabilities.Render:
        def render(chat: list[Message], tools: template_capabilities.Tools) -> tuple[str, Format]:
            parts, form = self._render(chat, options, stop, tools=tools)
            return _text(parts), form

        return render

    def _fit(
        self, messages: list[Message], options: ChatSettings, stop: StopFlag, plain: bool = False
    ) -> tuple[list[Message], ChatSettings]:
        """Rewrite the chat so that the template accepts it. Tools that became text are removed from the options."""
        template = self.template(stop)
        chat = list(_with_placeholders(messages, template.escaper))
        options = _with_languages(options, messages, template)
        variables, render = template_arguments(options, template), self._renderer(options, stop)
        rewrite = self._probe.rewrite_for(chat, bool(options.tools), plain, variables, render)
        chat = rewrite.apply(chat, options.tools, options.schema)
        return chat, dataclasses.replace(options, tools=[]) if rewrite.plain else options

    def _refuse_by_excerpts(
        self, limit: int, chat: list[Message], options: ChatSettings, stop: StopFlag
    ) -> None:
        """Rendering a huge request is slow, so try ever larger excerpts of it first."""
        whole, size = (chat, options.tools, options.template_args), QUICK
        while True:
            tools, arguments = (excerpts.of_value(value, size) for value in whole[1:])
            if (excerpt := excerpts.of_chat(chat, size), tools, arguments) == whole:
                return
            brief = dataclasses.replace(options, tools=tools, template_args=arguments)
            try:
                parts, _ = self._render(excerpt, brief, stop)
            except InvalidInputError:  # perhaps only because of what was left out
                return
            tokenizer = BoundedTokenizer(self._weights.vocab, limit, stop)
            count = len(self.template(stop).escaper.tokenize(parts, [[]] * MAX_COUNT, tokenizer))
            if count > limit:
                raise PromptOverLimitError
            size = int(size * max(2, 1.25 * limit / max(count, 1)))

    def _prompt(
        self, limit: int | None, messages: list[Message], options: ChatSettings, stop: StopFlag
    ) -> Prompt:
        try:
            parts, form, calls = self._text_and_formats(limit, messages, options, stop)
        except InvalidInputError:
            if not options.tools:
                raise
            # Some templates can describe only some schemas.
            parts, form, calls = self._text_and_formats(limit, messages, options, stop, plain=True)
        text, escaper, blocks = _text(parts), self.template(stop).escaper, dict[int, Block]()
        attached: list[list[int]] = []
        for attachment in (each for message in messages for each in message.get("media", ())):
            stop.check()
            if escaper.placeholder(len(attached)) not in text:
                raise InvalidInputError(
                    "The chat template leaves out a message that has an image or audio. "
                    "Move that part to a user message."
                )
            encoder = self._open_encoder()
            attached.append(expand(encoder, prepared(attachment), attachment.audio, blocks))
            if limit is not None and sum(map(len, attached)) > limit:
                raise PromptOverLimitError
        vocab = self._weights.vocab
        tokens = escaper.tokenize(parts, attached, BoundedTokenizer(vocab, limit, stop))
        return Prompt(vocab.begin(tokens), form, media=tuple(blocks.items()), plain_calls=calls)

    def _text_and_formats(
        self,
        limit: int | None,
        messages: list[Message],
        options: ChatSettings,
        stop: StopFlag,
        plain: bool = False,
    ) -> tuple[list[Part], Format, Format | None]:
        """Return the prompt's text, and the `format` and `plain_calls` fields of its `Prompt`."""
        chat, fitted = self._fit(messages, options, stop, plain)
        if limit is not None:
            self._refuse_by_excerpts(limit, chat, fitted, stop)
        probe, ask = self._probe, self._renderer(fitted, stop)
        render = functools.partial(self._render, chat, fitted, stop)
        has_calls = any("tool_calls" in message for message in chat)
        misprinted = probe.misprinted_types(ask) if has_calls else ()
        shown = probe.tools_to_show(fitted.tools, ask)
        parts, form = render(tools=shown, as_json=misprinted)
        if not fitted.tools:
            return parts, form, self._plain_calls(options, stop) if options.tools else None
        if not (form.calls_grammar or form.grammar):
            raise InvalidInputError(
                "This model's chat template cannot show tools, even as plain text. "
                "Pass another template as chat_template=."
            )
        form = _format_of_calls(form, shown, options, render)
        return parts, dataclasses.replace(form, nulls=probe.nulls(ask)), None

    def _plain_calls(self, options: ChatSettings, stop: StopFlag) -> Format:
        if not self._plain:
            self._plain.append(Template(self._weights, plain_tools.TEMPLATE, stop))
        chat, parallel = [{"role": "user", "content": ""}], options.parallel_tool_calls
        render = functools.partial(self._plain[0].render, chat, parallel=parallel, stop=stop)
        form = _format_of_calls(None, [], options, render)
        # Trigger on the tag's text, even if the vocabulary has a token for it.
        triggers = [re.escape(plain_tools.CALL_TAG)]
        return dataclasses.replace(form, opening="", trigger_patterns=triggers, trigger_tokens=[])


def _format_of_calls(
    form: Format | None,
    shown: template_capabilities.Tools,
    options: ChatSettings,
    render: Callable[..., tuple[list[Part], Format]],
) -> Format:
    """Build the grammar and parser for the real tools. Reuse `form`, which was made for `shown`, if it fits."""
    tools, forced = tool_parameters.with_open_objects(options.tools), options.forced_tools
    if forced:  # llama.cpp cannot force a tool by name, so the others are left out
        tools = [tool for tool in tools if tool["function"]["name"] in forced]
    is_tagged = form is not None and call_grammars.has_tagged_arguments(form.grammar)
    render = functools.partial(
        render, tools=call_grammars.all_optional(tools) if is_tagged else tools, for_prompt=False
    )
    if form is None or form.has_escapes or is_tagged or tools != shown:
        form = render()[1]
    if forced and not form.calls_grammar:
        form = render(forced=True)[1]
    # The calls-only grammar is needed only if a call is forced, or is the alternative to a schema.
    calls = form.calls_grammar if forced or options.schema is not None else ""
    if call_grammars.has_sorted_members(form.grammar):
        form = dataclasses.replace(
            form, parser=render(tools=call_grammars.taking_anything(tools))[1].parser
        )
    return dataclasses.replace(
        form,
        grammar=call_grammars.patch(form.grammar, tools),
        calls_grammar=call_grammars.patch(calls, tools, only_declared=True),
    )


def _count(tokenize: Callable[[], list[int]], limit: int) -> int:
    try:
        return len(tokenize())
    except PromptOverLimitError:
        return limit + 1


def _with_languages(options: ChatSettings, chat: list[Message], template: Template) -> ChatSettings:
    """Move TranslateGemma's language codes from the parts to the template's arguments, where llama.cpp reads them."""
    pairs = {pair for message in chat for pair in message.get("languages", {}).items()}
    if len(dict(pairs)) < len(pairs):
        raise InvalidInputError(
            "The message parts name different languages. Send a separate request for each language pair."
        )
    if unread := [key for key, _ in pairs if not template.reads(key)]:
        raise InvalidInputError(
            f"The chat template does not read {min(unread)}. Remove it from the message's parts."
        )
    return dataclasses.replace(options, template_args=options.template_args | dict(pairs))


def _with_placeholders(messages: list[Message], escaper: Escaper) -> Iterator[Message]:
    count = itertools.count()
    for message in messages:
        text, pieces, done = message["content"], [], 0
        for attachment in message.get("media", ()):
            pieces += [text[done : attachment.offset], escaper.placeholder(next(count))]
            done = attachment.offset
        rest = {key: value for key, value in message.items() if key not in ("media", "languages")}
        yield rest | {"content": "".join(pieces) + text[done:]}


def _text(parts: list[Part]) -> str:
    return "".join(text for _, text in parts)
