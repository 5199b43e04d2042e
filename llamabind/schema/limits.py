"""Limits on a schema's complexity. A small schema can be expensive, because references and counts multiply.

The grammar compilers recurse through references and cannot be interrupted, so we check these limits first.
"""

import json
from collections.abc import Iterator

from llamabind.errors import InvalidInputError
from llamabind.schema import pattern_size
from llamabind.schema.references import References
from llamabind.schema.traversal import Schema, branches, children, typed, walk

MAX_DEPTH = 512  # subschemas; llguidance takes about 4 KiB of stack for each
MAX_PROPERTIES = 2000  # of one object; compiling is quadratic in them
MAX_OPTIONAL_PARTS = 5000  # of one pattern; compiling is quadratic in these too
MAX_FORCED_BYTES = 65_536  # llguidance computes all forced text at once, on the engine's thread.
# llama.cpp's compiler, which tools go through, is slower, and expands a reference at each use.
MAX_OPTIONAL = 1000  # properties of one object
MAX_BRANCHES = 100_000  # paths through anyOf, oneOf, allOf and $ref, for one value
_DEFINITIONS = ("/$defs/", "/definitions/")  # these count only where they are referred to


def check(name: str, schema: Schema) -> None:
    # Both measures follow references. In a recursive schema, a part that is still being measured counts as 0.
    depths: dict[int, int] = {}
    sizes: dict[int, int] = {}  # the size in bytes of each subschema's shortest value
    references = References(schema)
    for node, parts in _innermost_first(schema, references):
        if references.is_broken(node):
            path = next((path for path, other in walk(schema) if other is node), "#")
            raise InvalidInputError(
                f"{name} has a '$ref' at {path} that points to nothing within it: "
                f"{node['$ref']!r:.200}. Put the definition in $defs."
            )
        depths[id(node)] = 1 + max((depths.get(id(part), 0) for part in parts), default=0)
        sizes[id(node)] = _min_size(node, references, sizes)
        _check_node(name, node, depths[id(node)], sizes[id(node)])


def check_tool(name: str, schema: Schema) -> None:
    check(name, schema)
    references = References(schema)
    n_branches: dict[int, int] = {}
    for node, _ in _innermost_first(schema, references):
        parts = branches(node) + references.targets(node)
        n_branches[id(node)] = sum(n_branches.get(id(part), 1) for part in parts) or 1
        if n_branches[id(node)] > MAX_BRANCHES:
            raise InvalidInputError(
                f"{name} has a value with over {MAX_BRANCHES:,} branches, counting through each "
                "$ref, which is the limit. Simplify its anyOf, oneOf and allOf."
            )
        optional = len(typed(node, "properties", dict)) - len(typed(node, "required", list))
        if optional > MAX_OPTIONAL:
            raise InvalidInputError(
                f"{name} has an object of {optional:,} optional properties, and a tool's limit is "
                f"{MAX_OPTIONAL:,}. Split it, or use additionalProperties."
            )


def check_pattern(name: str, pattern: str) -> None:
    if pattern_size.longer_than(MAX_FORCED_BYTES, pattern, max):
        raise InvalidInputError(
            f"With its repetitions written out, {name} is over the limit of {MAX_FORCED_BYTES:,} "
            "characters in one alternative. Shorten it."
        )
    if pattern_size.count_optional(pattern) > MAX_OPTIONAL_PARTS:
        raise InvalidInputError(
            f"There are over {MAX_OPTIONAL_PARTS:,} optional parts in {name}, which is the limit. "
            "Use a counted repetition."
        )


def reachable(schema: Schema) -> list[Schema]:
    """Return each subschema that can apply to a value, once."""
    return [node for node, _ in _innermost_first(schema, References(schema))]


def _innermost_first(
    schema: Schema, references: References
) -> Iterator[tuple[Schema, list[Schema]]]:
    """Yield each subschema with its parts. To avoid recursion, a node is visited again after its parts."""
    seen: set[int] = set()
    todo: list[tuple[Schema, list[Schema] | None]] = [(schema, None)]
    while todo:
        node, parts = todo.pop()
        if parts is not None:
            yield node, parts
        elif id(node) not in seen:
            seen.add(id(node))
            parts = [child for path, child in children(node) if not path.startswith(_DEFINITIONS)]
            parts += references.targets(node)
            todo.append((node, parts))
            todo += [(part, None) for part in reversed(parts)]


def allow(schema: Schema) -> bool:
    try:
        check("The schema", schema)
    except InvalidInputError:
        return False
    return True


def _check_node(name: str, node: Schema, depth: int, min_size: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidInputError(
            f"{name} is nested over {MAX_DEPTH} deep, counting through each $ref. Flatten it."
        )
    count = max(len(typed(node, "properties", dict)), len(typed(node, "required", list)))
    if count > MAX_PROPERTIES:
        raise InvalidInputError(
            f"{name} has an object of {count:,} properties, and the limit is {MAX_PROPERTIES:,}. "
            "Split it, or use additionalProperties."
        )
    check_pattern("a pattern of the schema", typed(node, "pattern", str))
    if min_size > MAX_FORCED_BYTES:
        raise InvalidInputError(
            f"{name} has a part whose shortest value is over the limit of {MAX_FORCED_BYTES:,} bytes. "
            "Shorten its constants, lower minItems, or require fewer properties."
        )


def _min_size(node: Schema, references: References, sizes: dict[int, int]) -> int:
    def size(part: object) -> int:
        return sizes.get(id(part), 0)

    properties = typed(node, "properties", dict)
    required = {name for name in typed(node, "required", list) if isinstance(name, str)}
    other = node.get("additionalProperties")
    count = node.get("minItems")
    count = int(count) if isinstance(count, int | float) else 0
    first = (typed(node, "prefixItems", list) or typed(node, "items", list))[:count]
    rest = max(size(node.get("items")), size(node.get("additionalItems")))
    constants = [node["const"]] if "const" in node else typed(node, "enum", list)
    either = typed(node, "anyOf", list) + typed(node, "oneOf", list)
    return max(
        sum(len(name) + 4 + size(properties.get(name, other)) for name in required),
        count + sum(map(size, first)) + (count - len(first)) * rest,
        # Count the longest constant, because the rest of it is forced once the model has begun it.
        max((len(json.dumps(value, ensure_ascii=False)) for value in constants), default=0),
        min(map(size, either), default=0),
        *map(size, typed(node, "allOf", list) + references.targets(node)),
    )
