"""Building a native sampler chain from sampler steps."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamabind import checks
from llamabind import samplers as s
from llamabind.backend.stopping import StopFlag
from llamabind.backend.weights import Weights
from llamabind.capi._cooperative import on_caller
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError, NativeError
from llamabind.keyword_hints import is_callable
from llamabind.runtime import native
from llamabind.runtime.threads import raisable

LogitsFunction: TypeAlias = Callable[[list[int], NDArray[np.float32]], NDArray[np.float32] | None]
StepLike: TypeAlias = s.Step | LogitsFunction

MAX_STEPS = 64
_PICKS = (s.Greedy, s.Dist, s.MirostatV2, s.AdaptiveP)
_DROPS = (s.TopK, s.TopP, s.MinP, s.Typical, s.TopNSigma, s.XTC, s.Infill)
_MIN_TEMPERATURE = 1e-6  # dividing by less can overflow, and 0 gives the same token


@dataclass(frozen=True)
class FormatGrammar(s.Step):
    """A grammar that llama.cpp generated for a chat format. The limits on users' grammars do not apply."""

    gbnf: str
    trigger_patterns: Sequence[str] = ()
    trigger_tokens: Sequence[int] = ()
    root: str = "root"


class AnswerPenalties(s.Penalties):
    """Penalties that ignore the prompt, like OpenAI's frequency and presence penalties."""


def check_steps(given: Iterable[object], n_vocab: int) -> list[s.Step]:
    steps: list[s.Step] = []
    for step in given:
        if is_callable(step) and not isinstance(step, type):
            step = s.Custom(step)
        if not isinstance(step, s.Step) or type(step) is s.Step:
            raise checks.wrong_type("A sampler step", step, "a value such as TopK(40)")
        if isinstance(step, s.Grammar) and (early := next(filter(_drops, steps), None)):
            raise InvalidInputError(
                f"{early} could drop every token that the grammar allows. Put Grammar before it."
            )
        checks.tokens(list(getattr(step, "biases", getattr(step, "trigger_tokens", ()))), n_vocab)
        steps.append(step)
        checks.integer("The number of sampler steps", len(steps), 1, MAX_STEPS)
    if [i for i, step in enumerate(steps) if isinstance(step, _PICKS)] != [len(steps) - 1]:
        raise InvalidInputError(
            "The last sampler step, and no other, must pick a token: "
            "Greedy(), Dist(), Mirostat(), MirostatV2() or AdaptiveP(...)."
        )
    return steps


def _drops(step: s.Step) -> bool:
    return isinstance(step, _DROPS) or (
        isinstance(step, s.Temperature) and step.value < _MIN_TEMPERATURE
    )


def _seed(seed: int | None) -> int:
    """Fit a seed into llama.cpp's 32 bits, avoiding the highest value, which means 'random'."""
    seed = secrets.randbits(64) if seed is None else seed
    if seed < lib.LLAMA_DEFAULT_SEED:
        return seed
    return int.from_bytes(hashlib.sha256(b"%d" % seed).digest()[:4], "little") >> 1


def _c_strings(texts: Iterable[str]) -> list[Any]:
    return [ffi.new("char[]", text.encode()) for text in texts]


class Chain:
    """A native sampler chain. It is freed when dropped, which is safe even after its model is freed."""

    def __init__(
        self, weights: Weights, steps: Iterable[s.Step], stop: StopFlag | None = None
    ) -> None:
        self._vocab = weights.vocab
        self._callbacks: list[Any] = []
        self._raised: list[BaseException] = []
        self._answer_only: list[Any] = []  # native samplers, which `raw` owns
        raw = lib.lb_sampler_new(weights.raw)
        if not raw:
            raise NativeError(f"Could not make a sampler: {native.reason()}")
        self.raw = ffi.gc(raw, lib.lb_sampler_free)
        for step in steps:
            if stop:
                stop.check()
            if not self._vocab.has_text and isinstance(step, s.Grammar | s.Dry | s.Infill):
                raise InvalidInputError(f"{type(step).__name__} needs a model with a tokenizer.")
            native.check(self._add(step), f"use this {type(step).__name__}")

    def accept(self, tokens: list[int], *, grammars: bool = True, others: bool = True) -> None:
        status = lib.lb_sampler_accept(self.raw, tokens, len(tokens), grammars, others)
        native.check(status, "accept the tokens")

    def try_grammars(self, tokens: list[int]) -> bool:
        """Feed the tokens to the grammars, and return whether they match. If not, reset the grammars."""
        try:
            self.accept(tokens, others=False)
        except InvalidInputError:
            native.check(lib.lb_sampler_reset_grammars(self.raw), "reset the grammar")
            return False
        return True

    def accept_prompt(self, tokens: list[int]) -> None:
        """Feed the prompt to a new chain's steps, except for grammars and `AnswerPenalties`."""
        self.accept(tokens, grammars=False)
        while self._answer_only:
            lib.llama_sampler_reset(self._answer_only.pop())

    def allowed(self) -> int:
        """A bitmask of the tokens that the grammars allow next."""
        mask = ffi.new("uint8_t[]", self._vocab.size // 8 + 1)
        native.check(lib.lb_sampler_allowed(self.raw, mask), "follow the grammar")
        return int.from_bytes(ffi.buffer(mask), "little")

    def take_state(self, other: "Chain") -> None:
        """Copy the state of `other`, which must have the same steps."""
        native.check(lib.lb_sampler_copy(self.raw, other.raw), "copy the sampler")

    def reset(self) -> None:
        native.check(lib.lb_sampler_reset(self.raw), "reset the sampler")

    def sample(self, logits: NDArray[np.float32]) -> int:
        request = ffi.new(
            "lb_sample_request *", {"sampler": self.raw, "grammar": True, "n_top": -1}
        )
        self._raised.clear()  # Ctrl-C may have left the previous call's exception here
        lib.lb_sample_from(request, ffi.from_buffer("float[]", logits), len(logits))
        if request.status != lib.LB_OK:
            raise self.error(request.status)
        return int(request.token)

    def error(self, status: int) -> BaseException:
        """The exception for a failed attempt to sample with this chain."""
        if self._raised:
            return self._raised.pop()
        kind = InvalidInputError if status == lib.LB_INVALID else NativeError
        return kind(f"Could not sample: {native.text(lib.lb_sampler_error(self.raw)).strip()}")

    def free(self) -> None:
        ffi.release(self.raw)

    def _add(self, step: s.Step) -> Any:
        if isinstance(step, s.Custom):
            self._callbacks.append(_callback(step, self._vocab.size, self._raised))
            return lib.lb_sampler_add_callback(self.raw, self._callbacks[-1])
        if isinstance(step, s.Grammar | FormatGrammar):
            patterns, tokens = _c_strings(step.trigger_patterns), list(step.trigger_tokens)
            gbnf, root = step.gbnf.encode(), step.root.encode()
            return lib.lb_sampler_add_grammar(
                self.raw, gbnf, root, patterns, len(patterns), tokens, len(tokens)
            )
        sampler = self._native(step)
        if isinstance(step, AnswerPenalties):
            self._answer_only.append(sampler)
        return lib.lb_sampler_add(self.raw, sampler, *_effect(step))

    def _native(self, step: s.Step) -> Any:
        vocab = self._vocab
        match step:
            case s.Greedy():
                return lib.llama_sampler_init_greedy()
            case s.Dist(seed):
                return lib.llama_sampler_init_dist(_seed(seed))
            case s.TopK(k):
                return lib.llama_sampler_init_top_k(k)
            case s.TopP(p, keep):
                return lib.llama_sampler_init_top_p(p, keep)
            case s.MinP(p, keep):
                return lib.llama_sampler_init_min_p(p, keep)
            case s.Typical(p, keep):
                return lib.llama_sampler_init_typical(p, keep)
            case s.TopNSigma(n):
                return lib.llama_sampler_init_top_n_sigma(n)
            case s.Temperature(value):
                return lib.llama_sampler_init_temp(value if value >= _MIN_TEMPERATURE else 0)
            case s.DynamicTemperature(value, delta, exponent):
                return lib.llama_sampler_init_temp_ext(value, delta, exponent)
            case s.XTC(probability, threshold, keep, seed):
                return lib.llama_sampler_init_xtc(probability, threshold, keep, _seed(seed))
            case s.Mirostat(tau, eta, seed, m):
                return lib.llama_sampler_init_mirostat(vocab.size, _seed(seed), tau, eta, m)
            case s.MirostatV2(tau, eta, seed):
                return lib.llama_sampler_init_mirostat_v2(_seed(seed), tau, eta)
            case s.AdaptiveP(target, decay, seed):
                return lib.llama_sampler_init_adaptive_p(target, decay, _seed(seed))
            case s.Penalties(repeat, frequency, presence, n):
                return lib.llama_sampler_init_penalties(vocab.size, n, repeat, frequency, presence)
            case s.Dry(multiplier, base, allowed, n, breakers):
                texts = _c_strings(breakers)
                return lib.llama_sampler_init_dry(
                    vocab.raw, multiplier, base, allowed, n, texts, len(texts)
                )
            case s.LogitBias(biases):
                return lib.llama_sampler_init_logit_bias(
                    vocab.size, len(biases), list(biases.items())
                )
            case s.Infill():
                return lib.llama_sampler_init_infill(vocab.raw)
        raise InvalidInputError(f"{step!r} is not one of the steps in llamabind.samplers.")


def _effect(step: s.Step) -> tuple[int, int, Any]:
    """Which logits a step can affect: its `lb_step_kind`, a number of tokens, and any token ids."""
    match step:
        case s.TopK(k) if k:
            return lib.LB_STEP_TOP, k, ffi.NULL
        case s.Greedy():
            return lib.LB_STEP_TOP, 1, ffi.NULL
        case s.Temperature():
            return lib.LB_STEP_SCALE, 0, ffi.NULL
        case s.Penalties():
            return lib.LB_STEP_RECENT, step.last_n, ffi.NULL
        case s.LogitBias(biases):
            return lib.LB_STEP_LISTED, len(biases), list(biases)
    return lib.LB_STEP_OTHER, 0, ffi.NULL


def _callback(step: s.Custom, n_vocab: int, raised: list[BaseException]) -> Any:
    def call(history: Any, n_history: int, pointer: Any) -> bool:
        row = np.frombuffer(ffi.buffer(pointer, 4 * n_vocab), np.float32)
        logits = row.copy()  # the function may keep it, and the row is about to be freed
        result = step.function(ffi.unpack(history, n_history) if n_history else [], logits)
        if result is not None and np.shape(result) != row.shape:
            raise InvalidInputError(f"A sampler function must return None or {n_vocab} logits.")
        row[:] = logits if result is None else result
        return True

    def keep(kind: object, error: BaseException, traceback: object) -> None:
        raised.append(raisable(error))

    return ffi.callback("lb_logits_callback", on_caller(call), error=False, onerror=keep)
