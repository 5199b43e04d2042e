"""A request in a form common to all protocols, and the interface for writing its response."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import llamabind as lb
from llamabind.protocols.problems import Problem

Json = dict[str, Any]
MAX_GENERATIONS = 64  # in one call


class Echo(NamedTuple):
    """A prompt as `echo` repeats it in the response. Its first token has no log-probability."""

    text: str
    first: str = ""
    logprobs: tuple[lb.Logprob, ...] = ()
    cached_tokens: int | None = None  # when it was scored, which caches it for the answer


class ResponseInfo(NamedTuple):
    """The parts of a response that are not the model's output."""

    id: str
    model: str
    created: int
    numbers: Iterator[int]  # sequence numbers for a stream's events, including a final error
    echoes: list[Echo]


class Writer(Protocol):
    """Writes one answer. Its JSON may hold functions, which `dumps` calls."""

    def whole(self, results: list[lb.Result]) -> Json: ...

    def events(self, index: int, item: lb.Chunk | lb.Result, usage: lb.Usage) -> Iterable[str]:
        """The stream's text for one generation's next chunk, or for its result."""


@dataclass
class EngineCall:
    """`n` calls of `chat` or `generate` for each prompt."""

    method: str
    prompts: list[Any]
    options: Json
    writer: Callable[[ResponseInfo], Writer]
    n: int = 1
    echo: bool = False
    stream: bool = False
    # The protocol's defaults, which the engine's defaults override.
    fallbacks: Json = field(default_factory=dict)
    # The protocol's name for each reasoning option, to report it as not applied.
    field_names: dict[str, str] = field(default_factory=dict)
    not_applied: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.options = {name: value for name, value in self.options.items() if value is not None}
        if not 0 < len(self.prompts) * self.n <= MAX_GENERATIONS:
            raise Problem(
                400, f"One request can ask for 1 to {MAX_GENERATIONS} answers.", param="n"
            )

    def fit(self, llm: "lb.Engine | lb.IsolatedEngine") -> None:
        """Adapt the options to a model. Clients send every model the same switches, so only report unused ones."""
        options = self.options
        self.options = {k: v for k, v in self.fallbacks.items() if k not in llm.defaults} | options
        thinking, effort = options.get("thinking"), options.get("reasoning_effort", "none")
        if thinking and not llm.template.can_think:
            del self.options["thinking"]
            self._report("thinking")
        elif thinking and thinking is not True and not llm.template.takes_budget:
            self.options["thinking"] = True
            self._report("thinking")
        if effort != "none" and not llm.template.can_think:
            self._report("reasoning_effort")
        if variables := options.get("template_args"):
            # Documents are content, so the engine refuses them if the template would not show them.
            unread = [n for n in variables if n not in llm.template.variables and n != "documents"]
            self.not_applied += [f"chat_template_kwargs.{name[:64]}" for name in unread[:20]]
            for name in unread:
                del variables[name]

    def _report(self, option: str) -> None:
        self.not_applied.append(self.field_names.get(option, option))

    def start(self, llm: "lb.Engine | lb.IsolatedEngine") -> Iterator[lb.Generation]:
        """Start the generations one by one. Call `fit` first."""
        seed = self.options.get("seed", llm.defaults.get("seed"))
        for prompt in self.prompts:
            for index in range(self.n):
                own = {} if seed is None else {"seed": (seed + index) % 2**64}
                yield getattr(llm, self.method)(prompt, **self.options | own)
