"""A compiled chat template, and the reply format that goes with each rendered prompt."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamabind.backend.escaping import ArgumentEscaper, Escaper, Part
from llamabind.backend.stopping import StopFlag
from llamabind.backend.weights import Weights
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError, MalformedAnswerError
from llamabind.files import ollama
from llamabind.runtime import native
from llamabind.runtime.upstream_text import template_fault

_OURS = ("messages", "tools", "bos_token", "eos_token", "add_generation_prompt")


class Parsed(NamedTuple):
    """A complete or partial reply, split into its parts."""

    content: str
    reasoning: str
    calls: list[tuple[str, ...]]  # id, name, arguments


@dataclass(frozen=True)
class Format:
    """The format in which a template expects a reply, with llama.cpp's parser and grammars for it."""

    parser: Any
    opening: str  # the end of the prompt, from where the assistant's turn begins
    thinks: bool
    think_start: str
    think_ends: list[str]
    stops: list[str]
    preserved: list[int]  # control tokens that the parser must see
    grammar: str
    trigger_patterns: list[str]
    trigger_tokens: list[int]
    calls_grammar: str
    call_tags: list[str]  # the tags that begin a tool call and trigger the grammar
    has_escapes: bool = False  # whether the grammar contains an escaped control token
    nulls: tuple[str, ...] = ()  # how null is written, in formats that do not quote strings

    def parse(self, text: bytes | bytearray, tokens: "array[int]", partial: bool) -> Parsed:
        """`tokens` has, for each byte, the token that starts there or -1."""
        out, starts = ffi.new("lb_fields *"), ffi.from_buffer("llama_token[]", tokens.tobytes())
        if lib.lb_parse(self.parser, bytes(text), starts, len(text), partial, out) != lib.LB_OK:
            raise MalformedAnswerError(
                f"{native.reason()}: {bytes(text[-200:]).decode(errors='replace')!r}. "
                "Try again, or check that the chat template is this model's."
            )
        content, reasoning, *rest = (field.decode(errors="replace") for field in native.fields(out))
        return Parsed(content, reasoning, [tuple(rest[i : i + 3]) for i in range(0, len(rest), 3)])


class Template:
    """A compiled Jinja chat template. The text of a message never becomes a control token."""

    def __init__(self, weights: Weights, source: str | None, stop: StopFlag | None = None) -> None:
        stop = stop or StopFlag()
        own = {
            key.removeprefix("tokenizer.chat_template"): str(value)
            for key, value in weights.metadata.items()
            if key.startswith("tokenizer.chat_template")
        }
        self.source = source or own.get("") or own.get(".tool_use", "")
        self._every_source = source or " ".join(own.values())
        names = native.fields(lib.lb_template_variables(self._every_source.encode()))
        self.variables = frozenset(name.decode(errors="replace") for name in names)
        if not self.source:
            name, why = weights.headers[0].path.name, ""
            if ollama.BLOB.fullmatch(name):
                name, why = "This Ollama model", " in Jinja, and llamabind cannot run Go templates"
            raise InvalidInputError(
                f"{name} has no chat template{why}. Use generate(), or pass "
                "Jinja source to the engine as chat_template=."
            )
        if not weights.vocab.has_text:
            raise InvalidInputError("This model has no tokenizer. Give generate() token ids.")
        raw = lib.lb_templates_new(weights.raw, (source or "").encode(), stop.raw)
        if not raw:
            reason = _input_fault("compile the chat template", stop)
            reason = template_fault(reason)
            raise InvalidInputError(
                f"The chat template does not compile: {reason}. Correct chat_template=."
            )
        self._raw = ffi.gc(raw, lib.lb_templates_free)
        self._vocab = weights.vocab
        self.escaper = Escaper(weights.vocab)

    def reads(self, variable: str) -> bool:
        return variable in self.variables

    def nearest_effort(self, effort: str) -> str:
        """Map an unusual reasoning effort to low, medium or high, unless the template mentions it."""
        is_named = any(f"{quote}{effort}{quote}" in self._every_source for quote in "\"'")
        usual = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
        return effort if is_named else usual.get(effort, effort)

    def render(
        self,
        messages: Sequence[dict[str, Any]],
        *,
        tools: Sequence[dict[str, Any]] = (),
        forced: bool = False,
        parallel: bool = True,
        schema: dict[str, Any] | None = None,
        thinking: bool = True,
        arguments: dict[str, Any] | None = None,
        stop: StopFlag | None = None,
        for_prompt: bool = True,
        as_json: tuple[type, ...] = (),
    ) -> tuple[list[Part], Format]:
        """Render a prompt. With `for_prompt=False` the tools are not escaped, so use only the format.

        Tool call arguments of the `as_json` types are written as JSON, and not by the template.
        """
        stop = stop or StopFlag()
        for name in arguments or ():
            if name in _OURS or not self.reads(name):
                raise InvalidInputError(
                    f"The chat template takes no argument {name!r}. Remove it from template_args."
                )
        if continued := messages[-1]["role"] == "assistant":
            for key in ("content", "reasoning_content"):  # llama.cpp tokenizes these with no limits
                self._vocab.tokenize(messages[-1].get(key, ""), False, False)
        given = {"messages": list(messages), "arguments": arguments or {}}
        request, values = self.escaper.hide(given, stop), ArgumentEscaper(as_json)
        request |= {
            "messages": list(map(values.hide, request["messages"])),
            "tools": self.escaper.hide(list(tools), stop) if for_prompt else list(tools),
            "forced": forced,
            "parallel": parallel,
            "thinking": thinking,
            "continue": continued,
        }
        request["schema"] = "" if schema is None else json.dumps(schema or {"type": "object"})
        out = ffi.new("lb_fields *")
        parser = lib.lb_render(
            self._raw, json.dumps(request, ensure_ascii=False).encode(), stop.raw, out
        )
        if not parser:
            reason = self.escaper.reveal(_input_fault("render the chat template", stop))[-600:]
            raise InvalidInputError(f"The chat template refused these messages or tools: {reason}")
        description, *parts = native.fields(out)
        has_escapes = for_prompt and request["tools"] != list(tools)
        owned = ffi.gc(parser, lib.lb_parser_free)
        texts = [(bool(p[0]), values.reveal(p[1:].decode(errors="replace"))) for p in parts]
        return texts, Format(owned, **json.loads(description), has_escapes=has_escapes)


def _input_fault(doing: str, stop: StopFlag) -> str:
    """Why the last native call failed. Raises if its input was not at fault."""
    status = lib.lb_error_status()
    stop.check()
    if status != lib.LB_INVALID:
        native.check(status, doing)
    return native.reason()
