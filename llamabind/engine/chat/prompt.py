"""A chat request as prompt tokens and a reply format, or the reason that it cannot be one."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from llamabind.core.weights import Weights
from llamabind.engine.chat import history
from llamabind.engine.chat.escaping import Part
from llamabind.engine.chat.messages import Message
from llamabind.engine.chat.template import Format, Template
from llamabind.engine.media import Block, expand
from llamabind.engine.options import Options
from llamabind.errors import InvalidInputError


class Prompt(NamedTuple):
    tokens: list[int]
    format: Format | None = None
    dropped_messages: int = 0
    media: tuple[tuple[int, Block], ...] = ()


class Chat:
    def __init__(self, weights: Weights, source: str | None) -> None:
        self._weights, self._source = weights, source
        self._lock = threading.Lock()
        self._template: Template | None = None

    @property
    def template(self) -> Template:
        with self._lock:
            self._template = self._template or Template(self._weights, self._source)
            return self._template

    def prompt(self, messages: list[Message], options: Options, max_length: int) -> Prompt:
        if options.overflow == "error":
            return self._prompt(messages, options)
        reserve = max_length // 4 if options.max_tokens is None else options.max_tokens
        budget = max_length - max(1, min(reserve, max_length // 2))
        # Each turn costs a few tokens of markup too.
        sizes = [
            len(self._weights.vocab.tokenize(m["content"], False, False)) + 3 for m in messages
        ]
        ranges = list(history.cuts([m["role"] for m in messages], sizes, budget))
        if sum(sizes) <= 2 * budget or not ranges:
            ranges.insert(0, (0, 0))
        for start, end in ranges:
            prompt = self._prompt(messages[:start] + messages[end:], options)
            if len(prompt.tokens) <= budget:
                break
        return prompt._replace(dropped_messages=end - start)

    def render(
        self, messages: list[Message], options: Options, **overrides: Any
    ) -> tuple[list[Part], Format]:
        # A forced call starts at once, unless reasoning was asked for.
        thinking = not options.forced_tools if options.thinking is None else bool(options.thinking)
        settings: dict[str, Any] = {
            "tools": options.tools,
            "parallel": options.parallel_tool_calls,
            "thinking": thinking,
            "arguments": options.template_args,
        }
        return self.template.render(list(self._with_placeholders(messages)), **settings | overrides)

    def _prompt(self, messages: list[Message], options: Options) -> Prompt:
        parts, reply_format = self.render(messages, options)
        text = _text(parts)
        advice = "Give the engine a template that supports tools as chat_template=."
        if options.tools:
            ignored = text == _text(self.render(messages, options, tools=[])[0])
            if ignored or not (reply_format.calls_grammar or reply_format.grammar):
                raise InvalidInputError(f"This model's chat template ignores tools. {advice}")
            if options.forced_tools:
                reply_format = self._forced_format(messages, options)
        names = {call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        if any(self.template.escaper.hide(name) not in text for name in names):
            raise InvalidInputError(f"This model's chat template ignores tool calls. {advice}")
        escaper, blocks = self.template.escaper, dict[int, Block]()
        attachments = [
            attachment for message in messages for attachment in message.get("media", ())
        ]
        attached = [expand(self._weights.projector, a, blocks) for a in attachments]
        if any(escaper.placeholder(i) not in text for i in range(len(attached))):
            raise InvalidInputError(
                "The chat template leaves out a message with an image or audio. Move it to a user's turn."
            )
        return Prompt(
            self._weights.vocab.begin(escaper.tokenize(parts, attached)),
            reply_format,
            media=tuple(blocks.items()),
        )

    def _with_placeholders(self, messages: list[Message]) -> Iterator[Message]:
        count = itertools.count()
        for message in messages:
            text, pieces, done = message["content"], [], 0
            for attachment in message.get("media", ()):
                pieces += [
                    text[done : attachment.offset],
                    self.template.escaper.placeholder(next(count)),
                ]
                done = attachment.offset
            yield {k: v for k, v in message.items() if k != "media"} | {
                "content": "".join(pieces) + text[done:]
            }

    def _forced_format(self, messages: list[Message], options: Options) -> Format:
        # Upstream cannot name a tool, so the grammar comes from a rendering without the others.
        tools = [tool for tool in options.tools if tool["function"]["name"] in options.forced_tools]
        form = self.render(messages, options, tools=tools)[1]
        if not form.calls_grammar:
            return self.render(messages, options, tools=tools, forced=True)[1]
        form.calls_grammar = _only_declared_calls(form.calls_grammar)
        return form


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
