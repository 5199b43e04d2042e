"""Resolves and inlines the `$ref` references of a schema."""

import contextlib
import json
from typing import Any

from llamabind.schema.traversal import (
    DEFINITIONS,
    Schema,
    branches,
    children,
    mapped,
    merged,
    typed,
    walk,
    without,
)

MAX_INLINED = 100_000  # bytes that inlining may add to one schema
_MAX_INLINED_DEPTH = 24  # subschemas


class References:
    """Resolves references with the `referencing` package. It never fetches anything."""

    def __init__(self, schema: Schema) -> None:
        self._found: dict[int, list[object]] = {}
        if '"$ref"' in json.dumps(schema):
            with contextlib.suppress(AttributeError, TypeError, ValueError):  # a malformed $id
                self._resolve(schema)

    def _resolve(self, schema: Schema) -> None:
        import referencing.jsonschema  # slow to import
        from referencing.exceptions import Unresolvable

        latest = referencing.jsonschema.DRAFT202012
        draft = referencing.jsonschema.specification_with(schema.get("$schema", ""), latest)
        # Schemas often mix the keywords of several drafts, so we find the subschemas ourselves.
        resource = referencing.Specification[Any](  # type: ignore[call-arg]
            name=draft.name,
            id_of=draft.id_of,
            subresources_of=lambda node: (child for _, child in children(node)),
            anchors_in=lambda _, node: draft.anchors_in(node),
            maybe_in_subresource=draft.maybe_in_subresource,
        ).create_resource
        registry = referencing.Registry[Any]().with_resource("", resource(schema)).crawl()
        root = registry.resolver().in_subresource(resource(schema))
        todo, seen = [(schema, root)], set()
        for node, scope in todo:
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            todo += [(child, scope.in_subresource(resource(child))) for _, child in children(node)]
            # llama.cpp ignores $id, and follows every pointer from the root.
            for resolver in (scope, root) if isinstance(node.get("$ref"), str) else ():
                with contextlib.suppress(Unresolvable):
                    target = resolver.lookup(node["$ref"])
                    self._found.setdefault(id(node), []).append(target.contents)
                    todo.append((target.contents, target.resolver))

    def is_broken(self, node: Schema) -> bool:
        return "$ref" in node and id(node) not in self._found

    def targets(self, node: Schema) -> list[Schema]:
        found = self._found.get(id(node), ())
        return list({id(target): target for target in found if isinstance(target, dict)}.values())


def inlined(schema: Schema) -> Schema:
    """Return a copy with each definition inlined where it is used. A recursive one is inlined only once."""
    references, room = References(schema), MAX_INLINED
    recursive, enclosing = {id(schema)}, list[int]()
    is_whole = True

    def expand(node: Any, depth: int) -> Any:
        nonlocal room, is_whole
        if not isinstance(node, dict):
            return node
        result = node | mapped(without(node, *DEFINITIONS), lambda x: expand(x, depth + 1))
        for target in references.targets(node)[:1]:
            if id(target) in enclosing:
                recursive.update(enclosing[enclosing.index(id(target)) :])
            if id(target) not in recursive and room > 0 and depth < _MAX_INLINED_DEPTH:
                room -= len(json.dumps(target))
                enclosing.append(id(target))
                written = without(expand(target, depth + 1), "title", "$id", "$anchor")
                enclosing.pop()
                return merged(written, without(result, "$ref"))
        is_whole &= "$ref" not in node
        return result

    result = expand(schema, 0)
    return without(result, *DEFINITIONS) if is_whole else result


def require_tags(schema: Schema) -> None:
    """Turn OpenAPI's `discriminator` into a tag that must be written, even if it has a default."""
    references = References(schema)
    for _, node in list(walk(schema)):
        tag = typed(node, "discriminator", dict).get("propertyName")
        node.pop("discriminator", None)
        for branch in branches(node) if isinstance(tag, str) else ():
            for member in references.targets(branch):
                required = typed(member, "required", list)
                if tag in typed(member, "properties", dict) and tag not in required:
                    member["required"] = [tag, *required]
