"""Rewrites a JSON Schema into one that llguidance can enforce.

Some changes make it stricter, such as forbidding unlisted properties. Others loosen it, and rely on the validation of
the finished answer.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import llguidance as llg
import regex

from llamabind.schema import limits
from llamabind.schema.references import References, require_tags
from llamabind.schema.traversal import Schema, branches, typed, walk

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_UUID_VERSIONS = {f"uuid{version}" for version in range(1, 9)}
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9][0-9]{_FOURS}|{_FOURS}00)-02-29)"
_UNENFORCED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", "divisibleBy", "disallow", "extends"),
)
# llguidance supports these only in some combinations. They are dropped if the schema fails to compile with them.
_PARTLY_SUPPORTED = ("minProperties", "maxProperties", "multipleOf", "patternProperties")
# These do not constrain a value, but llguidance would act on them or reject them.
_ANNOTATIONS = (
    "x-guidance",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "example",
    "nullable",
)
_ABOUT_OBJECTS = ("properties", "required", "minProperties", "patternProperties")


def attempts(original: Schema) -> Iterator[Schema]:
    """Yield versions of the schema to try compiling, strictest first."""
    tried = []
    for close, drop in [
        (True, ()),
        (True, _PARTLY_SUPPORTED),
        (False, ()),
        (False, _PARTLY_SUPPORTED),
    ]:
        schema = copy.deepcopy(original)
        require_tags(schema)
        nodes = {id(node): node for _, node in walk(schema)}
        nodes |= {id(node): node for node in limits.reachable(schema)}
        references = References(schema)
        for node in nodes.values():
            _relax(node, references, drop)
        if close:
            _Closer(references).close(schema)
        if schema not in tried:
            tried.append(schema)
            yield schema


def _relax(node: Schema, references: References, drop: tuple[str, ...]) -> None:
    """Remove or replace, in place, the keywords of a subschema that llguidance cannot enforce."""
    _spell_out_names(node, references)
    gone = [keyword for keyword in (*_ANNOTATIONS, *_UNENFORCED, *drop) if keyword in node]
    gone += [key for key in node if key.startswith("x-") and not isinstance(node[key], dict)]
    if isinstance(node.get("pattern"), str) and _is_beyond_grammars(node["pattern"]):
        gone.append("pattern")
    if "patternProperties" in gone:
        node.pop("additionalProperties", None)  # it would forbid what they allowed
    for keyword in gone:
        node.pop(keyword, None)
    if isinstance(node.get("oneOf"), list):
        _add(node, "anyOf", node.pop("oneOf"))
    if str(node.get("format")) in _UUID_VERSIONS:  # pydantic's own formats
        _add(node, "pattern", f"^.{{14}}{node['format'][-1]}.{{4}}[89ab]")
        node["format"] = "uuid"
    if "format" in node and not _is_known(str(node["format"])):
        del node["format"]
    # llguidance's dates include the year 0 and 29 February of any year, which date parsers reject.
    if node.get("format") in ("date", "date-time"):
        _add(node, "pattern", _REAL_DATE)


def _add(node: Schema, keyword: str, value: Any) -> None:
    if keyword not in node:
        node[keyword] = value
    elif isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append({keyword: value})


def _spell_out_names(node: Schema, references: References) -> None:
    """Express `propertyNames` with an enum or a pattern, as typed dict keys produce, in supported keywords."""
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    [names, *_] = references.targets(names) or [names]
    values, listed = node.get("additionalProperties", True), names.get("enum")
    if isinstance(listed, list) and len(listed) <= limits.MAX_PROPERTIES:
        node["properties"] = dict.fromkeys(map(str, listed), values)
    elif isinstance(names.get("pattern"), str) and not _is_beyond_grammars(names["pattern"]):
        node["patternProperties"] = {names["pattern"]: values}
    else:
        return
    node["additionalProperties"] = False


def _fails(schema: Schema) -> bool:
    return bool(llg.LLMatcher.validate_grammar(llg.LLMatcher.grammar_from_json_schema(schema)))


@functools.lru_cache(256)
def _is_known(name: str) -> bool:
    return not _fails({"type": "string", "format": name})


def _is_beyond_grammars(pattern: str) -> bool:
    """Whether a valid pattern needs look-around or the like. An invalid one is kept, so that it gets reported."""
    if not _fails({"type": "string", "pattern": pattern}):
        return False
    try:
        # `regex` would expand counted repetitions when it compiles them.
        regex.compile(regex.sub(r"\{\d+(,\d*)?\}", "{1}", pattern))
    except (regex.error, RecursionError):
        return False
    return True


class _Closer:
    """Forbids the properties that a schema does not name, so that the model invents none.

    An object that is composed of several subschemas is closed once, allowing the properties of all of them.
    """

    def __init__(self, references: References) -> None:
        self._references = references

    def close(self, root: Schema) -> None:
        nodes = limits.reachable(root)
        wholes = {id(node): self._parts(node) for node in nodes if self._is_composed(node)}
        shared = {id(part) for parts in wholes.values() for part in parts[1:]}
        for parts in wholes.values():  # a property that several parts describe is composed too
            owners: dict[str, list[Any]] = {}
            for name, value in (
                pair for p in parts for pair in typed(p, "properties", dict).items()
            ):
                owners.setdefault(name, []).append(value)
            for values in owners.values():
                objects = [v for v in values if isinstance(v, dict) and self._describes_object(v)]
                if len(objects) > 1:
                    shared |= {id(part) for value in objects for part in self._parts(value)}
        for node in nodes:
            if id(node) in shared:
                continue
            targets = self._references.targets(node)
            if id(node) in wholes:
                self._close(node, wholes[id(node)])
            # A shared target is not closed itself, so close it here at the reference.
            elif any(id(target) in shared for target in targets):
                self._close(node, self._parts(node))
            elif not targets:
                self._close(node, [node])

    def _describes_object(self, node: Schema) -> bool:
        return any("properties" in part for part in self._parts(node))

    @staticmethod
    def _is_composed(node: Schema) -> bool:
        has_own = not node.keys().isdisjoint(_ABOUT_OBJECTS)
        return "allOf" in node or sum([has_own, "anyOf" in node, "$ref" in node]) > 1

    def _parts(self, whole: Schema) -> list[Schema]:
        """Return the schema itself and every subschema that describes the same value."""
        parts, seen = [whole], {id(whole)}
        for node in parts:
            for part in branches(node) + self._references.targets(node):
                if isinstance(part, dict) and id(part) not in seen:
                    seen.add(id(part))
                    parts.append(part)
        return parts

    @staticmethod
    def _close(whole: Schema, parts: list[Schema]) -> None:
        described = [part["properties"] for part in parts if "properties" in part]
        required = [part["required"] for part in parts if "required" in part]
        if not described or "additionalProperties" in whole:
            return
        if not all(isinstance(x, dict) for x in described) or not all(
            isinstance(x, list) and all(isinstance(name, str) for name in x) for x in required
        ):
            return  # the compiler will say what is wrong
        is_open = any(part.get("additionalProperties", False) is not False for part in parts)
        if is_open or any("minProperties" in p or "patternProperties" in p for p in parts[1:]):
            return
        names = [name for group in described + required for name in group]
        if not names:  # like a schema with no "properties", this allows any keys
            return
        whole["properties"] = dict.fromkeys(names, True) | whole.get("properties", {})
        whole["additionalProperties"] = False
