"""A chat request as prompt tokens and a reply format, or the reason that it cannot be one."""

import threading
from typing import Any, NamedTuple

from llamabind.core.weights import Weights
from llamabind.engine.chat import history
from llamabind.engine.chat.escaping import Part
from llamabind.engine.chat.messages import Message
from llamabind.engine.chat.template import Format, Template
from llamabind.engine.options import Options
from llamabind.errors import InvalidInputError


class Prompt(NamedTuple):
    tokens: list[int]
    format: Format | None = None
    dropped_messages: int = 0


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
            "forced": bool(options.forced_tools),
            "parallel": options.parallel_tool_calls,
            "thinking": thinking,
            "arguments": options.template_args,
        }
        return self.template.render(messages, **settings | overrides)

    def _prompt(self, messages: list[Message], options: Options) -> Prompt:
        parts, reply_format = self.render(messages, options)
        advice = "Give the engine a template that supports tools as chat_template=."
        if options.tools:
            without = self.render(messages, options, tools=[], forced=False)[0]
            if _text(parts) == _text(without) or not reply_format.calls_grammar:
                raise InvalidInputError(f"This model's chat template ignores tools. {advice}")
            callable_ = [t for t in options.tools if t["function"]["name"] in options.forced_tools]
            if 0 < len(callable_) < len(options.tools):  # upstream cannot name a tool
                reply_format = self.render(messages, options, tools=callable_)[1]
        names = {call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        if any(self.template.escaper.hide(name) not in _text(parts) for name in names):
            raise InvalidInputError(f"This model's chat template ignores tool calls. {advice}")
        return Prompt(
            self._weights.vocab.begin(self.template.escaper.tokenize(parts)), reply_format
        )


def _text(parts: list[Part]) -> str:
    return "".join(text for _, text in parts)
