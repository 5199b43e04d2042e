"""A request's keywords, checked in the caller's thread and turned into plain data."""

import dataclasses
import difflib
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from llamabind import checks, samplers
from llamabind.backend.adapters import AdapterChoice, check_choice
from llamabind.backend.chain import StepLike, check_steps
from llamabind.engine.request import schema_limits, schemas
from llamabind.engine.request import tools as tool_specs
from llamabind.errors import InvalidInputError

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_CHOICES = 256
MAX_LOGPROBS = 100
CONSTRAINTS = ("schema", "regex", "choices", "grammar")
SAMPLING = {
    "temperature": (0, 1e6),
    "top_k": (0, checks.INT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
}


class GenerateOptions(TypedDict, total=False):
    """None means the same as leaving a keyword out. docs/engine.md explains each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    sampler: Sequence[StepLike] | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    ignore_eos: bool | None
    timeout: float | None
    cache: bool | str | None
    adapter: AdapterChoice
    schema: Mapping[str, Any] | type | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | int | None
    template_args: Mapping[str, Any] | None
    overflow: Literal["error", "drop_oldest"] | None


@dataclass
class Options:
    seed: int
    max_tokens: int | None = None
    sampling: dict[str, float] = field(default_factory=dict)
    logit_bias: samplers.LogitBias | None = None
    sampler: list[samplers.Step] | None = None
    stop: list[str] = field(default_factory=list)
    logprobs: int | None = None
    ignore_eos: bool = False
    timeout: float | None = None
    cache: bool | str = True
    adapter: dict[str, float] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    forced_tools: list[str] = field(default_factory=list)  # the answer must call one of these
    parallel_tool_calls: bool = True
    thinking: bool | int | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    overflow: str = "error"

    @property
    def constraint(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)


def check(
    keywords: Mapping[str, Any], allowed: Any, n_vocab: int, adapters: Collection[str] = ()
) -> Options:
    """`allowed` is the TypedDict of the method that was called."""
    for name in keywords.keys() - allowed.__annotations__.keys():
        close = difflib.get_close_matches(name, allowed.__annotations__, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise TypeError(f"Unexpected keyword argument {name!r}.{hint}")
    given = {name: value for name, value in keywords.items() if value is not None}
    options = Options(seed=secrets.randbits(31))
    for name, value in given.items():
        if name in SAMPLING:
            test: Any = checks.integer if name == "top_k" else checks.number
            options.sampling[name] = test(name, value, *SAMPLING[name])
        elif name in _CHECKS:
            setattr(options, name, _CHECKS[name](name, value))
    options.adapter = check_choice(given.get("adapter"), adapters)
    if options.logit_bias:
        checks.tokens(list(options.logit_bias.biases), n_vocab)
    if "sampler" in given:
        _take_sampler(options, given, n_vocab)
    _take_tool_choice(options, given.get("tool_choice", "auto"))
    _check_together(options, given)
    return options


def _strings(name: str, value: object, limit: int) -> list[str]:
    values = checks.items(name, value, "strings")
    checks.integer(f"The number of {name} strings", len(values), 0, limit)
    for text in values:
        size = len(checks.utf8(f"Each of {name}", text))
        checks.integer(f"The length of each of {name}", size, 1, MAX_STOP_LENGTH)
    return list(map(str, values))


def _choices(name: str, value: object) -> list[str]:
    labels = _strings(name, value, MAX_CHOICES)
    if not labels or len(set(labels)) < len(labels):
        raise InvalidInputError("choices must hold at least one label, and none twice.")
    return labels


def _template_args(name: str, value: object) -> Any:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict")
    return checks.plain(name, value)


def _schema(name: str, value: object) -> schemas.Schema:
    schema = schemas.json_schema(value)
    schema_limits.check("The schema", schema)
    return schema


def _regex(name: str, value: object) -> str:
    checks.integer("The length of regex", len(checks.utf8(name, value)), 1, schemas.MAX_BYTES)
    schema_limits.check_pattern("regex", str(value))
    return str(value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": checks.integer,
    "seed": lambda name, value: checks.integer(name, value, 0, 2**64 - 1),
    "logit_bias": lambda name, value: samplers.LogitBias(value),
    "stop": lambda name, value: _strings(
        name, [value] if isinstance(value, str) else value, MAX_STOPS
    ),
    "logprobs": lambda name, value: checks.integer(name, value, 0, MAX_LOGPROBS),
    "ignore_eos": checks.flag,
    "timeout": lambda name, value: checks.number(name, value, 0, 1e9),
    "cache": lambda name, value: (
        value if isinstance(value, bool) else checks.c_string(name, value).decode()
    ),
    "schema": _schema,
    "regex": _regex,
    "choices": _choices,
    "grammar": lambda name, value: samplers.Grammar(value).gbnf,
    "tools": lambda name, value: tool_specs.check(value),
    "parallel_tool_calls": checks.flag,
    "thinking": lambda name, value: (
        value if isinstance(value, bool) else checks.integer(name, value)
    ),
    "template_args": _template_args,
    "overflow": lambda name, value: checks.choice(name, value, ("error", "drop_oldest")),
}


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
    elif (
        checks.choice("tool_choice", choice, ["auto", "none", *(names and ["required"]), *names])
        == "none"
    ):
        options.tools = []
    elif choice != "auto":
        options.forced_tools = names if choice == "required" else [choice]


def _check_together(options: Options, given: dict[str, Any]) -> None:
    def refuse(first: str, second: str) -> InvalidInputError:
        return InvalidInputError(f"{first} cannot be combined with {second}. Leave one out.")

    binding = [name for name in CONSTRAINTS if name in given] + ["tools"] * bool(options.tools)
    binding += ["a Grammar step"] * any(
        isinstance(s, samplers.Grammar) for s in options.sampler or ()
    )
    if len(binding) > 1:
        raise refuse(*binding[:2])
    if binding and options.ignore_eos:
        raise refuse(binding[0], "ignore_eos")
    if options.stop and options.constraint in ("schema", "regex", "choices"):
        raise refuse(binding[0], "stop, which could cut the answer short")
    if options.choices:
        # A whole label is drawn at once, so there is no token for these to act on.
        by_token = [name for name in given if name.endswith(("_penalty", "_bias"))]
        by_token += [str(s) for s in options.sampler or () if isinstance(s, _BY_TOKEN)]
        if by_token:
            raise refuse("choices", by_token[0])
    if "enable_thinking" in options.template_args:
        if "thinking" in given:
            raise refuse("thinking", "template_args['enable_thinking']")
        options.thinking = checks.flag(
            "enable_thinking", options.template_args.pop("enable_thinking")
        )


_BY_TOKEN = (samplers.LogitBias, samplers.Penalties, samplers.Dry, samplers.Infill, samplers.Custom)
