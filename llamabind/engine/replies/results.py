"""The frozen values that an engine returns."""

import json
import reprlib
from dataclasses import dataclass, field, fields
from typing import Any, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

from llamabind.chat.tools.calls import ToolCall, ToolCallDelta
from llamabind.errors import AnswerError
from llamabind.keyword_hints import with_hints

T = TypeVar("T", default=Any, covariant=True)
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before sampling and constraints, with the `top` alternatives."""

    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        """`piece` decoded. A token can hold part of a character."""
        return self.piece.decode(errors="replace")


@with_hints
@dataclass(frozen=True, slots=True)
class Chunk:
    """What a generation has added since its last chunk."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_tokens` are those of the prompt that were not evaluated again, and
    `reasoning_tokens` those of the completion that were reasoning."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    dropped_messages: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """The sum of the prompt and completion tokens."""
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Timings:
    """Durations in seconds: `queued` until the request first ran, `prompt` from then to the first
    token, and `generation` from then to the end. `tokens_per_second` is the rate of the tokens
    after the first."""

    queued: float = 0.0
    prompt: float = 0.0
    generation: float = 0.0
    total: float = 0.0
    tokens_per_second: float = 0.0


@with_hints
@dataclass(frozen=True, slots=True, repr=False)
class Result(Generic[T]):
    """The complete output of a generation. `finish_reason` is None only in an error's `partial`.

    If the answer was cut off, `parsed` is None. When the schema allows null, reading it raises
    `AnswerError` instead.
    """

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[Logprob, ...]
    finish_reason: FinishReason | None
    usage: Usage
    seed: int
    stop: str | None = None  # the stop string that ended it
    parsed: T = None  # type: ignore[assignment]  # None unless the answer followed a schema to its end
    choice_probs: dict[str, float] | None = None
    timings: Timings = field(default=Timings(), compare=False)

    def __repr__(self) -> str:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 80
        brief.maxlevel = 2
        wanted = ("text", "reasoning", "tool_calls", "parsed", "finish_reason")
        names = [name for name in wanted if name in self.__dataclass_fields__]
        shown = [f"{name}={brief.repr(value)}" for name in names if (value := getattr(self, name))]
        return f"Result({', '.join([*shown, f'{len(self.tokens)} tokens'])})"

    @property
    def message(self) -> dict[str, Any]:
        """The answer as an assistant message, to append to the history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            }
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


class UnparsedResult(Result[Any]):
    """A result that was cut off under a schema that allows null, where None would look like an answer.

    `parsed` is not among its fields, so it can still be compared, copied, pickled and made a dict.
    """

    __slots__ = ()
    __dataclass_fields__ = {  # noqa: RUF012
        name: each for name, each in Result.__dataclass_fields__.items() if name != "parsed"
    }

    @classmethod
    def of(cls, result: Result) -> "UnparsedResult":
        return cls(**{each.name: getattr(result, each.name) for each in fields(cls)})

    @property
    def parsed(self) -> Any:
        error = AnswerError(
            "The answer was cut off, so it has no parsed value. Check finish_reason first, or give "
            "it more room with max_tokens or n_ctx."
        )
        error.partial = self
        raise error

    @parsed.setter
    def parsed(self, value: Any) -> None:
        """The dataclass's `__init__` assigns it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnparsedResult) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash(self._compared())

    def _compared(self) -> tuple[Any, ...]:
        return tuple(getattr(self, each.name) for each in fields(self) if each.compare)


@dataclass(frozen=True, slots=True)
class Stats:
    """An engine's current load, and its totals since it started. "Pool" means the KV cache."""

    queued: int
    active: int
    requests: int
    cache_hits: int  # requests that reused any tokens
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    tokens_per_second: float  # generated tokens, averaged over recent steps
    pool_tokens: int = 0  # what each tier of the prefix cache holds
    ram_bytes: int = 0
    disk_bytes: int = 0
    pool_hits: int = 0  # `cache_hits`, by the tier that had the prefix
    ram_hits: int = 0
    disk_hits: int = 0


class TemplateInfo(NamedTuple):
    """An engine's chat template: its `source`, and the names in it as `variables`.

    `can_think` says whether a chat can have `thinking=True`, and `takes_budget` whether that can
    be a number of tokens. All are empty or false if the engine has no template that compiles.
    """

    source: str = ""
    variables: frozenset[str] = frozenset()
    can_think: bool = False
    takes_budget: bool = False
