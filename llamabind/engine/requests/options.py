"""A request's keywords, checked in the caller's thread and turned into plain data."""

import dataclasses
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llamabind import checks, samplers
from llamabind.backend.adapters import check_choice
from llamabind.backend.chain import check_steps
from llamabind.chat.settings import ChatSettings
from llamabind.engine.requests.keywords import CHECKS, SAMPLING
from llamabind.errors import InvalidInputError

CONSTRAINTS = ("schema", "regex", "choices", "grammar")

if TYPE_CHECKING:

    @dataclass
    class _Declared(ChatSettings):
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

else:
    _FIELDS = [
        (name, Any, check.default)
        for name, check in CHECKS.items()
        if name not in SAMPLING and name not in ChatSettings.__annotations__
    ]
    _Declared = dataclasses.make_dataclass("_Declared", _FIELDS, bases=(ChatSettings,))


@dataclass
class Options(_Declared):
    """The checked keywords: one attribute for each that has a `Check`, and these."""

    seed: int = field(default_factory=lambda: secrets.randbits(31))
    sampling: dict[str, Any] = field(default_factory=dict)
    sampler: list[samplers.Step] | None = None
    adapter: dict[str, float] = field(default_factory=dict)
    given: frozenset[str] = frozenset()  # the keywords that were set, which override the model's

    @property
    def constraint(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def bindings(self) -> list[str]:
        """The names of whatever restricts the answer's form."""
        names = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if self.tools and names != ["schema"]:
            names.append("tools")
        if any(isinstance(step, samplers.Grammar) for step in self.sampler or ()):
            names.append("a Grammar step")
        return names


def check(given: dict[str, Any], n_vocab: int, adapters: Collection[str] = ()) -> Options:
    """Check a request's keywords. The caller has removed those that are None."""
    options = Options(given=frozenset(given))
    for name, value in given.items():
        if name in SAMPLING:
            options.sampling[name] = SAMPLING[name](name, value)
        elif name in CHECKS:
            setattr(options, name, CHECKS[name].run(name, value))
    options.adapter = check_choice(given.get("adapter"), adapters)
    if options.logit_bias:
        checks.tokens(list(options.logit_bias.biases), n_vocab)
    if "sampler" in given:
        _take_sampler(options, given, n_vocab)
    _take_tool_choice(options, given.get("tool_choice", "auto"))
    _check_together(options, given)
    return options


def _take_sampler(options: Options, given: dict[str, Any], n_vocab: int) -> None:
    if clash := sorted(given.keys() & {*SAMPLING, "logit_bias"}):
        raise InvalidInputError(f"sampler replaces {clash[0]}. Give one of them.")
    steps: list[Any] = check_steps(checks.items("sampler", given["sampler"], "steps"), n_vocab)
    if (own := getattr(steps[-1], "seed", None)) is not None:
        if "seed" in given:
            raise InvalidInputError(f"seed was given, and so was {steps[-1]}. Give one seed.")
        options.seed = own
    options.sampler = [
        dataclasses.replace(step, seed=options.seed) if getattr(step, "seed", 0) is None else step
        for step in steps
    ]


def _take_tool_choice(options: Options, choice: Any) -> None:
    names = [tool["function"]["name"] for tool in options.tools]
    if isinstance(choice, Mapping) and isinstance(function := choice.get("function"), Mapping):
        options.forced_tools = [checks.choice("tool_choice", function.get("name"), names)]
        return
    allowed = ["auto", "none", "required", *names] if names else ["auto", "none"]
    if checks.choice("tool_choice", choice, allowed) == "none":
        options.tools = []
    elif choice != "auto":
        options.forced_tools = names if choice == "required" else [choice]


def _check_together(options: Options, given: dict[str, Any]) -> None:
    def refuse(first: str, second: str) -> InvalidInputError:
        return InvalidInputError(f"{first} cannot be combined with {second}. Leave one out.")

    binding = options.bindings
    if len(binding) > 1:
        raise refuse(*binding[:2])
    if binding and options.ignore_eos:
        raise refuse(binding[0], "ignore_eos")
    if binding and options.min_tokens:
        raise refuse(binding[0], "min_tokens")
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise InvalidInputError("min_tokens is above max_tokens. Lower it, or raise max_tokens.")
    if options.forced_tools:
        options.schema = None  # the answer is a call
    if options.choices:
        # A whole label is sampled at once, so there is no token for these to act on.
        by_token = [name for name in given if name.endswith(("_penalty", "_bias", "_processor"))]
        by_token += ["dry_multiplier"] if given.get("dry_multiplier") else []
        by_token += [str(s) for s in options.sampler or () if isinstance(s, _BY_TOKEN)]
        if by_token:
            raise refuse("choices", by_token[0])


_BY_TOKEN = (samplers.LogitBias, samplers.Penalties, samplers.Dry, samplers.Infill, samplers.Custom)
