"""The keywords of `generate` and `chat`. Each is declared only here, with its type, check and description.

One that has a `Check` becomes an attribute of `Options`. The others depend on the model or on each other, and
`options.check` reads them.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

from typing_extensions import Doc

from llamabind import checks, samplers
from llamabind.backend.adapters import AdapterChoice
from llamabind.backend.chain import LogitsFunction, StepLike
from llamabind.chat.reasoning import EFFORTS
from llamabind.chat.tools import definitions as tool_specs
from llamabind.errors import InvalidInputError
from llamabind.schema import limits, python_types, traversal

MAX_STOPS = 64
MAX_STOP_LENGTH = 1000
MAX_CHOICES = 256
MAX_LOGPROBS = 100
MAX_WINDOW = 1 << 20  # of tokens that a penalty looks back over
CUTOFFS = {"top_k", "top_p", "min_p", "typical_p", "top_n_sigma"}
Checker = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Check:
    """`run` takes the keyword's name and value, and returns the value as plain data."""

    run: Checker
    default: Any = None


class Sampling(Check):
    """The check of a sampling option, whose default comes from the model. It goes into `Options.sampling`."""


def _integer(low: int, high: int) -> Checker:
    return functools.partial(checks.integer, low=low, high=high)


def _number(low: float, high: float) -> Checker:
    return functools.partial(checks.number, low=low, high=high)


def _one_of(*allowed: str) -> Checker:
    return lambda name, value: checks.choice(name, value, allowed)


def _stops(name: str, value: object) -> list[str]:
    return _strings(name, [value] if isinstance(value, str) else value, MAX_STOPS)


def _cache(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else checks.c_string(name, value).decode()


def _salt_digest(name: str, value: object) -> str:
    """Only the digest is kept, because a cache scope is written to saved files."""
    if not (data := checks.utf8(name, value)):
        raise InvalidInputError(f"{name} must not be empty. Give a secret string, or leave it out.")
    return hashlib.sha256(b"llamabind cache_salt\0" + data).hexdigest()


def _thinking(name: str, value: object) -> bool | int:
    return value if isinstance(value, bool) else checks.integer(name, value)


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
    _check_limits(json.dumps(schema))
    return schema


@functools.lru_cache(8)  # it can be slow, and many requests have the same schema
def _check_limits(schema: str) -> None:
    limits.check("The schema", json.loads(schema))


def _regex(name: str, value: object) -> str:
    data = checks.utf8(name, value)
    checks.integer("The length of regex", len(data), 1, traversal.MAX_BYTES)
    limits.check_pattern("regex", pattern := data.decode())
    return pattern


_FRACTION, _POSITIVE = Sampling(_number(0, 1)), Sampling(_number(0, 1e6))
_SIGNED, _WINDOW = Sampling(checks.number), Sampling(_integer(-1, MAX_WINDOW))


class GenerateKeywords(TypedDict, total=False):
    """`GenerateOptions` without `schema`, which is separate because it decides the result's type."""

    max_tokens: Annotated[
        int | None,
        Check(checks.integer),
        Doc(
            "The most tokens to generate. The default is the model's own limit. Without one, the "
            "answer runs to its end or fills the context."
        ),
    ]
    min_tokens: Annotated[
        int | None,
        Check(checks.integer, 0),
        Doc("The model may not end its answer before this many tokens. A stop string still can."),
    ]
    temperature: Annotated[
        float | None,
        _POSITIVE,
        Doc("0 always picks the likeliest token. The default is the model's own, or 0.8."),
    ]
    top_k: Annotated[
        int | None,
        Sampling(_integer(0, checks.INT32_MAX)),
        Doc(
            "Keep this many of the likeliest tokens; 0 keeps all. The default is the model's own. "
            "If neither the request nor the model sets any cutoff, `top_k` is 40, `top_p` is 0.95 "
            "and `min_p` is 0.05."
        ),
    ]
    top_p: Annotated[
        float | None,
        _FRACTION,
        Doc("Keep the likeliest tokens up to this total probability; 1 keeps all. See `top_k`."),
    ]
    min_p: Annotated[
        float | None,
        _FRACTION,
        Doc("Drop tokens below this fraction of the top token's probability. See `top_k`."),
    ]
    repeat_penalty: Annotated[
        float | None,
        Sampling(_number(1e-6, 1e6)),
        Doc(
            "Above 1, it discourages the last `repeat_last_n` tokens, the prompt's included. "
            "The default is the model's own, or 1."
        ),
    ]
    repeat_last_n: Annotated[
        int | None,
        _WINDOW,
        Doc("The window of `repeat_penalty` in tokens: the model's own, or 64. -1 covers all."),
    ]
    frequency_penalty: Annotated[
        float | None,
        _SIGNED,
        Doc("Subtracted from a token's logit for each time that it is in the answer so far."),
    ]
    presence_penalty: Annotated[
        float | None,
        _SIGNED,
        Doc("Subtracted from a token's logit if it is in the answer so far."),
    ]
    typical_p: Annotated[float | None, _FRACTION, Doc("Below 1, it turns on `samplers.Typical`.")]
    top_n_sigma: Annotated[float | None, _SIGNED, Doc("Above 0, it turns on `samplers.TopNSigma`.")]
    xtc_probability: Annotated[float | None, _FRACTION, Doc("Above 0, it turns on `samplers.XTC`.")]
    xtc_threshold: Annotated[float | None, _FRACTION, Doc("XTC's threshold. The default is 0.1.")]
    dynatemp_range: Annotated[
        float | None, _POSITIVE, Doc("Above 0, it turns on `samplers.DynamicTemperature`.")
    ]
    dynatemp_exponent: Annotated[
        float | None, _POSITIVE, Doc("The exponent of the dynamic temperature. The default is 1.")
    ]
    mirostat: Annotated[
        int | None,
        Sampling(_integer(0, 2)),
        Doc("1 or 2 samples with that version of Mirostat, in place of cutoffs such as `top_k`."),
    ]
    mirostat_tau: Annotated[
        float | None, Sampling(_number(0, 50)), Doc("Mirostat's target surprise. The default is 5.")
    ]
    mirostat_eta: Annotated[
        float | None, _FRACTION, Doc("Mirostat's learning rate. The default is 0.1.")
    ]
    dry_multiplier: Annotated[float | None, _POSITIVE, Doc("Above 0, it turns on `samplers.Dry`.")]
    dry_base: Annotated[
        float | None,
        Sampling(_number(1, 1e6)),
        Doc("The base of DRY's penalty. The default is 1.75."),
    ]
    dry_allowed_length: Annotated[
        int | None,
        _WINDOW,
        Doc("The longest repetition that DRY allows, in tokens. The default is 2."),
    ]
    dry_penalty_last_n: Annotated[
        int | None, _WINDOW, Doc("DRY's window in tokens. The default is 4,096, and -1 covers all.")
    ]
    dry_sequence_breakers: Annotated[
        Sequence[str] | None,
        Sampling(lambda name, value: samplers.Dry(breakers=value).breakers),
        Doc("Strings that end a repetition, for DRY."),
    ]
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Check(lambda name, value: samplers.LogitBias(value)),
        Doc("A dict of token id to what is added to its logit; `-math.inf` bans it."),
    ]
    seed: Annotated[
        int | None,
        Check(_integer(0, 2**64 - 1)),
        Doc("The default is a random seed, which is reported in `Result.seed`."),
    ]
    sampler: Annotated[
        Sequence[StepLike] | None,
        Doc("A list of steps from `llamabind.samplers`, in place of the sampling keywords."),
    ]
    logits_processor: Annotated[
        LogitsFunction | None,
        Check(lambda name, value: samplers.Custom(value)),
        Doc(
            "A function of the tokens so far and the logits, as for `samplers.Custom`. "
            "It runs before the usual sampling."
        ),
    ]
    stop: Annotated[
        str | Sequence[str] | None,
        Check(_stops),
        Doc("A string, or several, that ends the answer and is left out of it."),
    ]
    logprobs: Annotated[
        int | None,
        Check(_integer(0, MAX_LOGPROBS)),
        Doc("Report the log-probability of each token, and of this many alternatives."),
    ]
    ignore_eos: Annotated[
        bool | None, Check(checks.flag, False), Doc("Prevent the model from ending its answer.")
    ]
    keep_special_tokens: Annotated[
        bool | None,
        Check(checks.flag),
        Doc("Put the text of control tokens into the answer, except the one that ends it."),
    ]
    timeout: Annotated[
        float | None,
        Check(_number(0, 1e9)),
        Doc("Seconds from the call, after which it raises `DeadlineError`."),
    ]
    priority: Annotated[
        int | None,
        Check(_integer(-(2**63), 2**63 - 1), 0),
        Doc("A lower number runs sooner, as in vLLM. The default is 0, and 1 for `map`."),
    ]
    caller: Annotated[
        str | None,
        Check(lambda name, value: checks.utf8(name, value).decode(), ""),
        Doc(
            "A name for whoever asks, such as a tenant. Callers take turns, and `priority` orders "
            "only the requests of one caller."
        ),
    ]
    cache: Annotated[
        bool | str | None,
        Check(_cache, True),
        Doc(
            "False bypasses the prefix cache in both directions. A string shares prefixes only with "
            "requests that give the same one."
        ),
    ]
    cache_salt: Annotated[
        str | None,
        Check(_salt_digest),
        Doc(
            "A secret string, as in vLLM. Requests share cached prefixes only when they have the "
            "same `cache` and the same `cache_salt`."
        ),
    ]
    adapter: Annotated[
        AdapterChoice,
        Doc("The name of one of the model's LoRA adapters, or a dict of name to scale."),
    ]
    regex: Annotated[str | None, Check(_regex), Doc("A pattern that the whole answer must match.")]
    choices: Annotated[
        Sequence[str] | None,
        Check(_choices),
        Doc(
            "Labels, of which the answer is the likeliest, or a random one if you set "
            "`temperature`. Their probabilities are in `Result.choice_probs`."
        ),
    ]
    grammar: Annotated[
        str | None,
        Check(lambda name, value: samplers.Grammar(value).gbnf),
        Doc("GBNF that the answer must follow."),
    ]


class ChatKeywords(GenerateKeywords, total=False):
    """`ChatOptions` without `schema`."""

    tools: Annotated[
        Sequence[Mapping[str, Any] | Callable[..., Any]] | None,
        Check(lambda name, value: tool_specs.check(value)),
        Doc(
            "Typed functions, or OpenAI's tool dictionaries. Calls are in `Result.tool_calls`. "
            "With `schema`, the model either calls or answers in that."
        ),
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None, Doc('"auto", "none", "required" or a tool\'s name.')
    ]
    parallel_tool_calls: Annotated[
        bool | None, Check(checks.flag), Doc("False allows one call at most.")
    ]
    thinking: Annotated[
        bool | int | None,
        Check(_thinking),
        Doc(
            "True starts reasoning, False prevents it, and a number is its budget of tokens. By "
            "default the template and the model decide."
        ),
    ]
    reasoning_effort: Annotated[
        str | None,
        Check(_one_of(*EFFORTS)),
        Doc(
            '"none", "minimal", "low", "medium", "high", "xhigh" or "max". A template that reads '
            "this variable receives it. For other reasoning models it sets a token budget, and "
            "otherwise it has no effect."
        ),
    ]
    template_args: Annotated[
        Mapping[str, Any] | None, Check(_template_args), Doc("Variables for the chat template.")
    ]
    overflow: Annotated[
        Literal["error", "drop_oldest"] | None,
        Check(_one_of("error", "drop_oldest")),
        Doc('"error", or "drop_oldest" to leave out old turns of a chat that does not fit.'),
    ]


class GenerateOptions(GenerateKeywords, total=False):
    """The keywords of `generate`. None means the same as leaving one out."""

    schema: Annotated[
        Any,
        Check(_schema),
        Doc(
            "A JSON Schema, or any type that pydantic knows, that the answer must follow. The "
            "value is in `Result.parsed`."
        ),
    ]


class ChatOptions(GenerateOptions, ChatKeywords, total=False):
    """The keywords of `chat`."""


CHECKS: dict[str, Check] = {
    name: note
    for name, hint in ChatOptions.__annotations__.items()
    for note in hint.__metadata__
    if isinstance(note, Check)
}
SAMPLING = {name: check.run for name, check in CHECKS.items() if isinstance(check, Sampling)}
