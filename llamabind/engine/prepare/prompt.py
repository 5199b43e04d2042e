"""A chat request as prompt tokens and a reply format, or the reason that it cannot be one."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llamabind.backend.escaping import Escaper, Part
from llamabind.backend.fitting import QUICK, Meter, OverfullError, fewest_tokens
from llamabind.backend.media import Block, expand
from llamabind.backend.projector import Encoder
from llamabind.backend.stopping import StopFlag
from llamabind.backend.template import Format, Template
from llamabind.backend.weights import Weights
from llamabind.engine.prepare import history, turns
from llamabind.engine.request.messages import Message
from llamabind.engine.request.options import Options
from llamabind.errors import InvalidInputError


class Prompt(NamedTuple):
    """The tokens to evaluate and, for a chat, the format that the answer will have."""

    tokens: list[int]
    format: Format | None = None
    dropped_messages: int = 0
    media: tuple[tuple[int, Block], ...] = ()


_MANY_MESSAGES = 100  # from here on, a template that is quadratic in them is slow
_KEPT_WIDTH = 8  # characters for each token of the limit, at each end of a shortened text


class Chat:
    """Makes prompts with a model's chat template, or with the one given in its place."""

    def __init__(
        self, weights: Weights, source: str | None, open_encoder: Callable[[], Encoder]
    ) -> None:
        self._weights, self._source, self._open_encoder = weights, source, open_encoder
        self._compiled: list[Template] = []  # empty until it is first needed
        self._markup: dict[turns.Turn, int | None] = {}

    def template(self, stop: StopFlag) -> Template:
        # Threads may compile it at once, but all use the first: each has an escape mark of its own.
        if not self._compiled:
            self._compiled.append(Template(self._weights, self._source, stop))
        return self._compiled[0]

    def prompt(
        self,
        messages: list[Message],
        options: Options,
        max_length: int,
        *,
        must_fit: bool = True,
        stop: StopFlag | None = None,
    ) -> Prompt:
        """With `must_fit`, a long prompt of over `max_length` tokens may raise `OverfullError`."""
        stop = stop or StopFlag()
        limit = max_length if must_fit else None
        if options.overflow == "error":
            return self._prompt_within(limit, messages, options, stop)
        reserve = max_length // 4 if options.max_tokens is None else options.max_tokens
        budget = max_length - max(1, min(reserve, max_length // 2))
        roles, texts = [m["role"] for m in messages], [m["content"] for m in messages]
        sizes = history.measure(
            roles, list(map(len, texts)), lambda i: self._size(texts[i], budget, stop), budget
        )
        ranges = list(history.cuts(roles, sizes, budget))
        if sum(sizes) <= 2 * budget or not ranges:
            ranges.insert(0, (0, 0))
        for start, end in ranges[:-1]:
            with contextlib.suppress(OverfullError):
                prompt = self._prompt_within(
                    budget, messages[:start] + messages[end:], options, stop
                )
                if len(prompt.tokens) <= budget:
                    return prompt._replace(dropped_messages=end - start)
        start, end = ranges[-1]
        prompt = self._prompt_within(limit, messages[:start] + messages[end:], options, stop)
        return prompt._replace(dropped_messages=end - start)

    def render(
        self, messages: list[Message], options: Options, stop: StopFlag, **overrides: Any
    ) -> tuple[list[Part], Format]:
        # A forced call starts at once, unless reasoning was asked for.
        thinking = not options.forced_tools if options.thinking is None else bool(options.thinking)
        settings: dict[str, Any] = {
            "tools": options.tools,
            "parallel": options.parallel_tool_calls,
            "thinking": thinking,
            "arguments": options.template_args,
            "stop": stop,
        }
        template = self.template(stop)
        return template.render(
            list(_with_placeholders(messages, template.escaper)), **settings | overrides
        )

    def _size(self, text: str, budget: int, stop: StopFlag) -> int:
        """A message's tokens, or too few if even those are twice the budget."""
        try:
            tokens = Meter(self._weights.vocab, 2 * budget, stop).tokenize(text, False)
        except OverfullError:
            return 2 * budget + 1
        return len(tokens) + 3  # each turn costs a few tokens of markup too

    def _prompt_within(
        self, limit: int | None, messages: list[Message], options: Options, stop: StopFlag
    ) -> Prompt:
        if limit is not None:
            self._refuse_by_turns(limit, messages, options, stop)
            self._refuse_by_long_texts(limit, messages, options, stop)
        return self._prompt(limit, messages, options, stop)

    def _refuse_by_turns(
        self, limit: int, messages: list[Message], options: Options, stop: StopFlag
    ) -> None:
        """Count, without rendering, what every template shows."""
        texts = list(turns.texts_of_tools(options.tools))
        markup = 0
        long = len(messages) >= _MANY_MESSAGES or sum(len(m["content"]) for m in messages) > QUICK
        if long and self._markup_of(turns.EXCHANGE, stop) is not None:
            texts += turns.texts_of_messages(messages)
            for turn, count in turns.count(messages).items():
                markup += count * (self._markup_of(turn, stop) or 0)
        if not long and len(texts) < _MANY_MESSAGES:
            return
        # Beside the markup, a text can split into a token less than it does alone.
        room = limit - markup + len(texts)
        if room < 0 or fewest_tokens(self._weights.vocab, texts, room, stop) > room:
            raise OverfullError

    def _markup_of(self, turn: turns.Turn, stop: StopFlag) -> int | None:
        """The tokens that the template adds to such a turn. None if it drops or refuses old ones."""
        if turn not in self._markup:
            try:
                short, long = (
                    len(self._prompt(None, turns.example(turn, n), Options(0), stop).tokens)
                    for n in (8, 9)
                )
            except InvalidInputError:  # the request's own rendering will say why, if it fails too
                short = long = 0
            added = long - short - len(turn)  # each text of the example is one token
            self._markup[turn] = added if added >= 0 else None
        return self._markup[turn]

    def _refuse_by_long_texts(
        self, limit: int, messages: list[Message], options: Options, stop: StopFlag
    ) -> None:
        """Only the template knows whether it shows a very long text, so try it on the text's ends."""
        given = [list(map(_without_media, messages)), options.template_args]
        shortened = _shortened(given, max(QUICK, _KEPT_WIDTH * limit))
        if shortened == given:
            return
        template = self.template(stop)
        try:
            parts, _ = self.render(shortened[0], options, stop, arguments=shortened[1])
            meter = Meter(self._weights.vocab, limit, stop)
            tokens = template.escaper.tokenize(parts, [], meter)
        except InvalidInputError:  # perhaps because of the shortening
            return
        if len(tokens) > limit:
            raise OverfullError

    def _prompt(
        self, limit: int | None, messages: list[Message], options: Options, stop: StopFlag
    ) -> Prompt:
        parts, reply_format = self.render(messages, options, stop)
        text = _text(parts)
        escaper, blocks = self.template(stop).escaper, dict[int, Block]()
        attachments = [
            attachment for message in messages for attachment in message.get("media", ())
        ]
        attached = []
        for attachment in attachments:
            stop.check()
            attached.append(expand(self._open_encoder(), attachment.data, attachment.audio, blocks))
        if any(escaper.placeholder(i) not in text for i in range(len(attached))):
            raise InvalidInputError(
                "The chat template leaves out a message with an image or audio. Move it to a user's turn."
            )
        meter = Meter(self._weights.vocab, limit, stop)
        tokens = escaper.tokenize(parts, attached, meter)
        advice = "Give the engine a template that supports tools as chat_template=."
        if options.tools:
            ignored = text == _text(self.render(messages, options, stop, tools=[])[0])
            if ignored or not (reply_format.calls_grammar or reply_format.grammar):
                raise InvalidInputError(f"This model's chat template ignores tools. {advice}")
            if options.forced_tools:
                reply_format = self._forced_format(messages, options, stop)
        names = {call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        if any(escaper.hide(name, stop) not in text for name in names):
            raise InvalidInputError(f"This model's chat template ignores tool calls. {advice}")
        return Prompt(self._weights.vocab.begin(tokens), reply_format, media=tuple(blocks.items()))

    def _forced_format(self, messages: list[Message], options: Options, stop: StopFlag) -> Format:
        # Upstream cannot name a tool, so the grammar comes from a rendering without the others.
        tools = [tool for tool in options.tools if tool["function"]["name"] in options.forced_tools]
        form = self.render(messages, options, stop, tools=tools)[1]
        if not form.calls_grammar:
            return self.render(messages, options, stop, tools=tools, forced=True)[1]
        return dataclasses.replace(form, calls_grammar=_only_declared_calls(form.calls_grammar))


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


def _only_declared_calls(gbnf: str) -> str:
    """Drop the ways to start that are only a part of a call, or that call an unknown tool."""
    rules = dict(line.split(" ::= ", 1) for line in gbnf.split("\n") if " ::= " in line)
    starts = rules.pop("root").split(" | ")
    inner = {word.strip("()?*+") for name in starts for word in rules[name].split() if word != name}
    rules["root"] = " | ".join([name for name in starts if name not in inner] or starts)
    return "".join(
        f"{name} ::= {body.replace(' | tool-undeclared)', ')')}\n" for name, body in rules.items()
    )


def _text(parts: list[Part]) -> str:
    return "".join(text for _, text in parts)
