"""JSON Schemas and regular expressions as token masks, through llguidance."""

import copy
import functools
import json
import threading
import time
from typing import Any

import llguidance as llg

from llamabind.backend.weights import Weights
from llamabind.engine.request import schema_limits
from llamabind.engine.request.schemas import Schema, walk
from llamabind.errors import InvalidInputError

CACHED = 64
_SEARCH_SECONDS = 0.3  # of CPU time, to find which keyword a schema fails at
# One fixed layout: nothing is spent on white space, and the text between values is forced.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_STRICT: Any = {"lenient": False, "coerce_one_of": False}
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9][0-9]{_FOURS}|{_FOURS}00)-02-29)"


class Matcher:
    """One request's place in a constraint."""

    def __init__(self, raw: llg.LLMatcher) -> None:
        self._raw = raw

    def mask(self) -> bytes:
        mask = self._raw.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._raw.consume_token(token)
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
    """Compiles constraints, and keeps the latest. Its matchers call the model, which must stay alive."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._lock = threading.Lock()
        self._compile = functools.lru_cache(CACHED)(self._compile_anew)

    def matcher(self, schema: Schema | None, regex: str | None) -> Matcher:
        compiled = self._compile(json.dumps(schema), regex)
        with self._lock:  # llguidance lets one thread at a time use an object
            return Matcher(compiled.deep_copy())

    def _compile_anew(self, schema_text: str, regex: str | None) -> llg.LLMatcher:
        schema = json.loads(schema_text)
        if regex is None:
            grammar = _json_grammar(_with_real_dates(_closed(schema)))
        else:
            grammar = llg.LLMatcher.grammar_from_lark(f"start: /{llg.regex_to_lark(regex, 'd')}/")
        limits = llg.LLParserLimits(verbose_errors=False)
        matcher = llg.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # finds a constraint that nothing satisfies
        if problem := matcher.get_error() or "".join(matcher.get_grammar_warnings()):
            where = "The regex" if regex is not None else _culprit(schema)
            raise InvalidInputError(
                f"{where} cannot be enforced: {_brief(problem)}. Change or remove it."
            )
        return matcher

    @functools.cached_property
    def _tokenizer(self) -> Any:
        vocab = self._weights.vocab
        pieces = vocab.pieces()
        for token in vocab.not_text():
            pieces[token] = b"\xff" + pieces[token]  # llguidance's mark of what is not text
        function, argument = vocab.tokenizer_addresses()
        if not vocab.endings:
            raise InvalidInputError(
                "This model has no token that ends a text, so it takes no constraint."
            )
        return llg.LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=argument,
            tokenize_fptr=function,
            eos_token=vocab.endings,
        )


def _brief(message: str) -> str:
    return " ".join(message.split())[:300].rstrip(".")


def _json_grammar(schema: Schema) -> str:
    try:
        return llg.LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT, overrides=_STRICT)
    except ValueError as error:
        raise InvalidInputError(f"The schema is not valid: {error}") from None


def _closed(schema: Schema) -> Schema:
    """Forbid properties that the schema does not name, where that cannot change what it means."""
    schema = copy.deepcopy(schema)
    nodes = [node for _, node in walk(schema)]
    about_objects = {"properties", "required", "minProperties", "patternProperties"}
    for node in nodes:
        if node.keys() & {"allOf", "oneOf"} or (
            node.keys() & {"anyOf", "$ref"} and node.keys() & about_objects
        ):
            return schema
    for node in nodes:
        named, required = node.get("properties"), node.get("required", [])
        if not isinstance(named, dict) or not isinstance(required, list) or "minProperties" in node:
            continue
        if all(isinstance(name, str) and name in named for name in required):
            node.setdefault("additionalProperties", False)
    return schema


def _with_real_dates(schema: Schema) -> Schema:
    """llguidance's dates include the year 0 and every 29 February, which no parser takes."""
    schema = copy.deepcopy(schema)
    for _, node in walk(schema):
        if node.get("format") in ("date", "date-time"):
            node.setdefault("pattern", _REAL_DATE)
    return schema


def _culprit(schema: Schema) -> str:
    """The innermost keyword that fails, found by compiling each subschema a keyword at a time."""
    deadline = time.thread_time() + _SEARCH_SECONDS
    nodes = dict(walk(schema))
    for path, node in nodes.items():
        tried: Schema = {}
        for keyword in sorted(node, key=lambda keyword: keyword != "type"):
            if time.thread_time() > deadline:
                return "The schema at #"
            text = json.dumps(tried | {keyword: node[keyword]})
            if keyword == "$ref" and str(node[keyword]) not in nodes:
                return f"The keyword '$ref' at {path}"
            if (keyword != "oneOf" and '"$ref"' in text) or keyword in ("$defs", "definitions"):
                continue
            tried[keyword] = node[keyword]
            alone = tried | {
                key: schema[key]
                for key in ("$defs", "definitions")
                if key in schema and '"$ref"' in text
            }
            if not schema_limits.allow(alone):  # an unused definition has not been checked
                continue
            if llg.LLMatcher.validate_grammar_with_warnings(_json_grammar(alone))[1]:
                return f"The keyword {keyword!r} at {path}"
    return "The schema at #"
