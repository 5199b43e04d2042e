"""A request's keywords, checked in the caller's thread and turned into plain data."""

import dataclasses
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from llamabind import checks, keyword_hints, samplers
from llamabind.backend.adapters import AdapterChoice, check_choice
from llamabind.backend.chain import StepLike, check_steps
from llamabind.chat import tools as tool_specs
from llamabind.errors import InvalidInputError
from llamabind.schema import limits, python_types, traversal

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_CHOICES = 256
MAX_LOGPROBS = 100
CONSTRAINTS = ("schema", "regex", "choices", "grammar")
# Each as a value of `thinking`, for a template that does not read it.
EFFORTS: dict[str, bool | int] = {"none": False, "minimal": 128, "low": 1024, "medium": 4096}
EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), True)
SAMPLING = {
    "temperature": (0, 1e6),
    "top_k": (0, checks.INT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
}


class GenerateKeywords(TypedDict, total=False):
    """Those of `GenerateOptions` but `schema`, which decides a result's type."""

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
    keep_special_tokens: bool | None
    timeout: float | None
    cache: bool | str | None
    adapter: AdapterChoice
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None


class ChatKeywords(GenerateKeywords, total=False):
    """The same for `ChatOptions`."""

    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | int | None
    reasoning_effort: str | None
    template_args: Mapping[str, Any] | None
    overflow: Literal["error", "drop_oldest"] | None


class GenerateOptions(GenerateKeywords, total=False):
    """The keywords of `generate`. None means the same as leaving one out.

    Args:
        max_tokens: The most tokens to write. By default it runs to its end, or fills the context.
        temperature: 0 always picks the likeliest token. The default is the model's own, or 0.8.
        top_k: Keep this many of the likeliest tokens; 0 keeps all. The model's own, or 40.
        top_p: Keep the likeliest tokens up to this total probability. The model's own, or 0.95.
        min_p: Keep tokens at least this share as likely as the likeliest. The model's own, or 0.05.
        repeat_penalty: Above 1, it discourages the last 64 tokens. The model's own, or 1.
        frequency_penalty: Subtracted from a token's logit for each time it is among the last 64.
        presence_penalty: Subtracted from a token's logit if it is among the last 64.
        logit_bias: A dict of token id to what is added to its logit; `-math.inf` bans it.
        seed: Fresh by default, and reported in `Result.seed`.
        sampler: A list of steps from `llamabind.samplers`, in place of the sampling keywords.
        stop: A string, or several, that ends the answer and is left out of it.
        logprobs: Report each token's log-probability, and this many alternatives'.
        ignore_eos: Never end by the model's own choice.
        keep_special_tokens: Put the text of control tokens into the answer, but for the one that ends it.
        timeout: Seconds from the call, after which it raises `DeadlineError`.
        cache: False neither reads nor leaves a cached prefix. A string shares prefixes only with
            requests that give the same one.
        adapter: The name of one of the model's LoRA adapters, or a dict of name to scale.
        schema: A JSON Schema, or any type that pydantic knows, that the answer must follow. The
            value is in `Result.parsed`.
        regex: A pattern that the whole answer must match.
        choices: Labels, of which the answer is one. Their chances are in `Result.choice_probs`.
        grammar: GBNF that the answer must follow.
    """

    schema: Any


class ChatOptions(GenerateOptions, ChatKeywords, total=False):
    """The keywords that only `chat` has.

    Args:
        tools: Typed functions, or OpenAI's tool dictionaries. Calls are in `Result.tool_calls`.
            With `schema`, the model either calls or answers in that.
        tool_choice: "auto", "none", "required" or a tool's name.
        parallel_tool_calls: False allows one call at most.
        thinking: True starts reasoning, False prevents it, and a number is its budget of tokens.
            By default the template and the model decide.
        reasoning_effort: "none", "minimal", "low", "medium", "high", "xhigh" or "max". A template that
            reads it gets it; for another that reasons it is a budget; otherwise it has no effect.
        template_args: Variables for the chat template.
        overflow: "error", or "drop_oldest" to leave out old turns of a chat that does not fit.
    """


@dataclass
class Options:
    """The checked keywords, with the defaults of those that do not depend on the model."""

    seed: int
    max_tokens: int | None = None
    sampling: dict[str, float] = field(default_factory=dict)
    logit_bias: samplers.LogitBias | None = None
    sampler: list[samplers.Step] | None = None
    stop: list[str] = field(default_factory=list)
    logprobs: int | None = None
    ignore_eos: bool = False
    keep_special_tokens: bool = False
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
    reasoning_effort: str | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    overflow: str = "error"
    # Only the server sets these two.
    tuning: dict[str, Any] = field(default_factory=dict)  # see `tuning.py`
    may_skip_thinking: bool = False  # on a template that cannot honour it

    @property
    def constraint(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)


def refuse_unknown(keywords: Mapping[str, Any], allowed: Any) -> None:
    """`allowed` is the TypedDict of the method that was called."""
    for name in keywords.keys() - allowed.__annotations__.keys():
        raise keyword_hints.unknown(str(name), allowed.__annotations__)


def check(keywords: Mapping[str, Any], n_vocab: int, adapters: Collection[str] = ()) -> Options:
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
    return [text.encode().decode() for text in values]  # str() would give an Enum member's name


def _choices(name: str, value: object) -> list[str]:
    labels = _strings(name, value, MAX_CHOICES)
    if not labels or len(set(labels)) < len(labels):
        raise InvalidInputError("choices must hold at least one label, and none twice.")
    return labels


def _template_args(name: str, value: object) -> Any:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict")
    return checks.plain(name, value)


def _schema(name: str, value: object) -> traversal.Schema:
    schema = python_types.json_schema(value)
    limits.check("The schema", schema)
    return schema


def _regex(name: str, value: object) -> str:
    data = checks.utf8(name, value)
    checks.integer("The length of regex", len(data), 1, traversal.MAX_BYTES)
    limits.check_pattern("regex", pattern := data.decode())
    return pattern


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": checks.integer,
    "seed": lambda name, value: checks.integer(name, value, 0, 2**64 - 1),
    "logit_bias": lambda name, value: samplers.LogitBias(value),
    "stop": lambda name, value: _strings(
        name, [value] if isinstance(value, str) else value, MAX_STOPS
    ),
    "logprobs": lambda name, value: checks.integer(name, value, 0, MAX_LOGPROBS),
    "ignore_eos": checks.flag,
    "keep_special_tokens": checks.flag,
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
    "reasoning_effort": lambda name, value: checks.choice(name, value, EFFORTS),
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
        return
    allowed = ["auto", "none", "required", *names] if names else ["auto", "none"]
    if checks.choice("tool_choice", choice, allowed) == "none":
        options.tools = []
    elif choice != "auto":
        options.forced_tools = names if choice == "required" else [choice]


def _check_together(options: Options, given: dict[str, Any]) -> None:
    def refuse(first: str, second: str) -> InvalidInputError:
        return InvalidInputError(f"{first} cannot be combined with {second}. Leave one out.")

    binding = [name for name in CONSTRAINTS if name in given]
    if options.tools and binding != ["schema"]:
        binding.append("tools")
    if any(isinstance(step, samplers.Grammar) for step in options.sampler or ()):
        binding.append("a Grammar step")
    if len(binding) > 1:
        raise refuse(*binding[:2])
    if binding and options.ignore_eos:
        raise refuse(binding[0], "ignore_eos")
    if options.forced_tools:
        options.schema = None  # the answer is a call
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
