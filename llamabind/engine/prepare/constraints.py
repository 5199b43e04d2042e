"""JSON Schemas and regular expressions as token masks, through llguidance."""

import functools
import json
import threading
from collections.abc import Sequence
from typing import Any

import llguidance as llg
import llguidance.numpy

from llamabind.backend.weights import Weights
from llamabind.cpu_budget import CpuBudget
from llamabind.errors import InvalidInputError
from llamabind.schema import limits, lowering
from llamabind.schema.number_bounds import DigitMasks, NumberWatch
from llamabind.schema.traversal import Schema, walk

CACHED = 64
_RETRY_SECONDS = 0.5  # of CPU time, after which no looser version of a schema is tried
_SEARCH_SECONDS = 0.3  # of CPU time, to find which keyword a schema fails at
_MAX_ITEMS = 5 * limits.MAX_PROPERTIES  # the parser holds four for each optional property
# With one fixed layout, no tokens are spent on white space, and the text between values is forced.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}
# llguidance allows a whole slice of the vocabulary at once, and tries the other tokens one by one.
# Its own slices serve JSON's strings. These hold most tokens, and serve a regex that allows words.
_WORD_SLICES = ["[a-z]{1,30}", "[a-z ]{1,30}", "[a-zA-Z ]{1,30}"]


class ConstraintMatcher:
    """Tracks one request's progress through a constraint."""

    def __init__(
        self, compiler: "Compiler", raw: llg.LLMatcher, numbers: NumberWatch | None
    ) -> None:
        self._compiler, self._raw, self._numbers = compiler, raw, numbers
        self._next_mask: bytes | None = None

    def compute_masks(self, matchers: Sequence["ConstraintMatcher"]) -> None:
        """Compute the next mask of each of one engine's matchers, in parallel."""
        masks = self._compiler.masks([matcher._raw for matcher in matchers])  # noqa: SLF001
        for matcher, mask in zip(matchers, masks, strict=True):
            matcher._next_mask = mask  # noqa: SLF001

    def mask(self) -> bytes:
        mask = self._next_mask or self._raw.compute_bitmask()
        self._check()
        return self._numbers.limit(mask) if self._numbers else mask

    def accept(self, token: int) -> None:
        self._next_mask = None
        self._raw.consume_token(token)
        if self._numbers:
            self._numbers.accept(token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._raw.compute_ff_tokens()

    @property
    def complete(self) -> bool:
        return self._raw.is_stopped()

    def _check(self) -> None:
        if self._raw.is_error():
            raise InvalidInputError(
                f"The constraint could not be followed: {_brief(self._raw.get_error())}. Simplify it."
            )


class Compiler:
    """Compiles and caches constraints. Its matchers call the model, which must stay alive."""

    def __init__(self, weights: Weights, threads: int = 1) -> None:
        self._weights, self._threads = weights, threads
        self._lock = threading.Lock()
        self._compile = functools.lru_cache(CACHED)(self._compile_anew)

    def matcher(self, schema: Schema | None, regex: str | None) -> ConstraintMatcher:
        compiled = self._compile(json.dumps(schema), regex)
        numbers = NumberWatch(self._digit_masks) if regex is None else None
        with self._lock:  # llguidance lets one thread at a time use an object
            return ConstraintMatcher(self, compiled.deep_copy(), numbers)

    def masks(self, matchers: list[llg.LLMatcher]) -> list[bytes]:
        rows = llguidance.numpy.allocate_token_bitmask(len(matchers), self._weights.vocab.size)
        places = [(matcher, row) for row, matcher in enumerate(matchers)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, places, rows)
        return [row.tobytes() for row in rows]

    @functools.cached_property
    def _executor(self) -> llg.LLExecutor:
        return llg.LLExecutor(self._threads)

    def _compile_anew(self, schema_text: str, regex: str | None) -> llg.LLMatcher:
        if regex is not None:
            lark = f"start: /{llg.regex_to_lark(regex, 'd')}/"
            matcher, problem = self._try(llg.LLMatcher.grammar_from_lark(lark))
            if problem:
                raise _unenforceable("The regex", problem)
            return matcher
        budget = CpuBudget(_RETRY_SECONDS)
        for schema in lowering.attempts(json.loads(schema_text)):
            matcher, problem = self._try(_json_grammar(schema))
            if not problem:
                return matcher
            if budget.left() <= 0:
                break
        raise _unenforceable(_culprit(schema), problem)

    def _try(self, grammar: str) -> tuple[llg.LLMatcher, str]:
        limits = llg.LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
        matcher = llg.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a constraint that nothing satisfies
        return matcher, matcher.get_error() or "".join(matcher.get_grammar_warnings())

    @functools.cached_property
    def _digit_masks(self) -> DigitMasks:
        return DigitMasks(self._weights.vocab.pieces())

    @functools.cached_property
    def _tokenizer(self) -> Any:
        vocab = self._weights.vocab
        pieces = vocab.pieces()
        for token in vocab.not_text():
            pieces[token] = b"\xff" + pieces[token]  # llguidance's marker for a special token
        function, argument = vocab.tokenizer_addresses()
        if not vocab.endings:
            raise InvalidInputError(
                "This model has no end-of-text token, so it cannot follow a schema or a regex."
            )
        return llg.LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=argument,
            tokenize_fptr=function,
            eos_token=vocab.endings,
            slices=_WORD_SLICES + llg.LLTokenizer.general_slices(),
        )


def _unenforceable(where: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"{where} cannot be enforced: {_brief(problem)}. Change or remove it.")


def _brief(message: str) -> str:
    return " ".join(message.split())[:300].rstrip(".")


def _json_grammar(schema: Schema) -> str:
    try:
        return llg.LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT, overrides=_STRICT)
    except ValueError as error:
        raise InvalidInputError(f"The schema is not valid: {error}") from None


def _culprit(schema: Schema) -> str:
    """The innermost keyword that fails, found by compiling each subschema a keyword at a time."""
    budget = CpuBudget(_SEARCH_SECONDS)
    nodes = dict(walk(schema))
    for path, node in nodes.items():
        tried: Schema = {}
        for keyword in sorted(node, key=lambda keyword: keyword != "type"):
            if budget.left() <= 0:
                return "The schema at #"
            text = json.dumps(tried | {keyword: node[keyword]})
            if keyword == "$ref" and str(node[keyword]) not in nodes:
                return f"The keyword '$ref' at {path}"
            if '"$ref"' in text or keyword in ("$defs", "definitions"):
                continue
            tried[keyword] = node[keyword]
            if not limits.allow(tried):  # an unused definition has not been checked
                continue
            if llg.LLMatcher.validate_grammar_with_warnings(_json_grammar(tried))[1]:
                return f"The keyword {keyword!r} at {path}"
    return "The schema at #"
