"""Patches the GBNF grammar that llama.cpp generates for tool calls.

That grammar stops a number at 16 digits and requires arguments in one order, which would steer a model that meant
something else into a wrong call. Rules that this module does not recognize are left unchanged.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from llamabind.schema.number_bounds import MAX_DIGITS, MAX_EXPONENT_DIGITS

Rules = dict[str, str]
# The most members of one object that may come in any order. Each one doubles the number of rules.
MAX_TRACKED = 5
MAX_ADDED = 8000  # rules added to one grammar, so that it compiles within the time limit
_MEMBER = re.compile(r'"\\".*\\"" space ":" space \S+')
_EXTRA_MEMBER = re.compile(r'\S+ ":" space \S+')
_OBJECT = re.compile(r'"\{" space (?P<required>[^(]*)(?P<optional>\(.*\)\?)? space "\}"')
_NAME = re.compile(r'(?<!")[A-Za-z][\w-]*')
_TAG = r"(?:tool-(\d+)-arg|ling3-arg-(\d+))-\d+"
_TAG_RULE = re.compile(rf"^{_TAG} ::= ", re.MULTILINE)
_TAGS = re.compile(rf"\((?P<space>space \()?(?P<names>{_TAG}(?: \| [\w-]+)+)(?(space)\))\)\*")
_OPENING, _COMMA = '"{" space ', '"," space'
_LITERAL = r'"(?:[^"\\]|\\.)*"'
_GEMMA_MEMBER = re.compile(rf'\(\((?:{_LITERAL}|\((?:{_LITERAL}|[ |])+\)) ":"\) space [\w-]+\)')
_GEMMA_EXTRA_MEMBER = "gemma4-dict-kv"


def has_sorted_members(gbnf: str) -> bool:
    """Whether the format is Gemma 4's.

    Its parser also requires every object's members in alphabetical order, unless it is built for tools that accept
    any arguments.
    """
    return f"\n{_GEMMA_EXTRA_MEMBER} ::= " in gbnf


def taking_anything(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    anything = {"type": "object", "additionalProperties": True}
    return [tool | {"function": tool["function"] | {"parameters": anything}} for tool in tools]


def has_tagged_arguments(gbnf: str) -> bool:
    """Whether each argument has its own tag.

    The parser then also requires one order, unless it is built for tools whose arguments are all optional.
    """
    return bool(_TAG_RULE.search(gbnf))


def all_optional(tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Make all arguments optional, until `patch` requires them again. A single argument needs no change."""
    changed = []
    for tool in tools:
        parameters = tool["function"]["parameters"]
        if isinstance(named := parameters.get("properties"), dict) and len(named) > 1:
            parameters = parameters | {"required": []}
        changed.append(tool | {"function": tool["function"] | {"parameters": parameters}})
    return changed


def patch(gbnf: str, tools: Sequence[dict[str, Any]], only_declared: bool = False) -> str:
    if not gbnf:
        return gbnf
    rules: Rules = dict(line.split(" ::= ", 1) for line in gbnf.split("\n") if " ::= " in line)
    if only_declared:
        _only_declared_calls(rules)
    added: Rules = {}
    for name, body in rules.items():
        body = _with_whole_numbers(name, body)
        body = _TAGS.sub(lambda found: _tags_in_any_order(found, tools, added), body)
        if _GEMMA_EXTRA_MEMBER in rules:
            rules[name] = _sorted_members_in_any_order(name, body, rules, added)
        else:
            rules[name] = _object_in_any_order(body, rules, added)
    return "".join(f"{name} ::= {body}\n" for name, body in (rules | added).items())


def _only_declared_calls(rules: Rules) -> None:
    """Remove the alternatives of `root` that match only part of a call, a call to an unknown tool, or no call."""
    starts = rules["root"].split(" | ")
    inner = {word.strip("()?*+") for name in starts for word in rules[name].split() if word != name}
    rules["root"] = " | ".join([name for name in starts if name not in inner] or starts)
    for name in starts:
        rules[name] = _with_a_first_call(rules[name])
    for name, body in rules.items():
        rules[name] = body.replace(" | tool-undeclared)", ")")


def _with_a_first_call(body: str) -> str:
    body = re.sub(r"^(\(?[\w-]+)\?", r"\1", body)
    depths = itertools.accumulate((c == "(") - (c == ")") for c in body)
    end = list(depths).index(0) + 1  # of the group that it begins with
    required = {"?": "", "*": "+"}.get(body[end : end + 1])
    return body if required is None or body[0] != "(" else body[:end] + required + body[end + 1 :]


def _with_whole_numbers(name: str, body: str) -> str:
    if '\\"' in body:  # a string's pattern
        return body
    body = body.replace("[-+]? integral-part", f"[-+]? [0-9]{{1,{MAX_EXPONENT_DIGITS}}}")
    if name.endswith("-number"):  # these have no bound at all
        body = body.replace("[0-9]*", "[0-9]{0,15}").replace("[0-9]+", "[0-9]{1,16}")
    more = MAX_DIGITS - 16
    return re.sub(r"(?<=\[0-9\]\{)(\d+),(1[0-6])", lambda m: f"{m[1]},{int(m[2]) + more}", body)


def _object_in_any_order(body: str, rules: Rules, added: Rules) -> str:
    found = _OBJECT.fullmatch(body)
    if not found or len(added) > MAX_ADDED:
        return body
    required = [name for name in _NAME.findall(found["required"]) if name != "space"]
    optional, extra = [], []
    names = _NAME.findall(found["optional"] or "")
    seen = {"space"}
    for name in names:  # the list grows as we follow the rules for the rest of the object
        if name not in seen:
            seen.add(name)
            if _MEMBER.fullmatch(rules.get(name, "")):
                optional.append(name)
            elif _EXTRA_MEMBER.fullmatch(rules.get(name, "")):
                extra.append(name)
            elif "-rest" in name:
                names += _NAME.findall(rules[name])
            else:
                return body
    is_known = all(_MEMBER.fullmatch(rules.get(name, "")) for name in required)
    if not is_known or len(required + optional + extra) < 2:
        return body
    return _object_of(required, optional, extra, added)


def _sorted_members_in_any_order(name: str, body: str, rules: Rules, added: Rules) -> str:
    """An object's first member is in its own rule, and each later one opens a numbered rule."""
    if not body.startswith(_OPENING) or len(added) > MAX_ADDED:
        return body
    parts = [body.removeprefix(_OPENING)]
    while (rest := rules.get(f"{name}-rest-{len(parts)}")) is not None:
        parts.append(rest.removeprefix(f"{_COMMA} "))
    required, optional = list[str](), list[str]()
    for part in parts:
        if not (member := _GEMMA_MEMBER.search(part)):
            return body
        is_required = part.startswith(member[0]) and not part.startswith(f"{member[0]}?")
        (required if is_required else optional).append(member[0])
    extra = [_GEMMA_EXTRA_MEMBER] if _GEMMA_EXTRA_MEMBER in parts[-1] else []
    return _object_of(required, optional, extra, added)


def _object_of(required: list[str], optional: list[str], extra: list[str], added: Rules) -> str:
    first, _ = _in_any_order(required, optional, extra, _COMMA, added)
    return f'{_OPENING}{first}{"" if required else "?"} space "}}"'


def _tags_in_any_order(found: re.Match[str], tools: Sequence[dict[str, Any]], added: Rules) -> str:
    parameters = tools[int(found[3] or found[4])]["function"]["parameters"]
    names = dict(zip(found["names"].split(" | "), parameters.get("properties", ()), strict=False))
    if len(names) != found["names"].count("|") + 1:
        return found[0]
    wanted = parameters.get("required")
    required = [name for name, key in names.items() if isinstance(wanted, list) and key in wanted]
    optional = [name for name in names if name not in required]
    return _in_any_order(required, optional, [], "space" if found["space"] else "", added)[1]


def _in_any_order(
    required: list[str], optional: list[str], repeated: list[str], separator: str, added: Rules
) -> tuple[str, str]:
    """Add rules that accept the members in any order.

    Returns the names of two entry rules: one starts with a member, and the other with a separator. Each added rule
    stands for a set of remaining members. If there are too many members to track, optional ones are allowed to
    repeat. If there are still too many, the required ones keep their order.
    """
    most = MAX_TRACKED if len(added) < MAX_ADDED else 0
    if len(required + optional) > most:
        optional, repeated = [], optional + repeated
    prefix, keep_order = f"order-{len(added)}", len(required) > most
    if repeated:
        added[f"{prefix}-any"] = " | ".join(repeated)
    states = [tuple(required + optional)]
    numbers = {states[0]: 0}
    for number, left in enumerate(states):
        alternatives = [f"{prefix}-any {prefix}-after-{number}"] if repeated else []
        for member in left[:1] if keep_order else left:
            rest = tuple(other for other in left if other != member)
            if rest not in numbers:
                numbers[rest] = len(states)
                states.append(rest)
            alternatives.append(f"{member} {prefix}-after-{numbers[rest]}")
        may_end = not any(member in required for member in left)
        if alternatives:
            added[f"{prefix}-next-{number}"] = " | ".join(alternatives)
        following = f"({separator} {prefix}-next-{number})" if alternatives else '""'
        added[f"{prefix}-after-{number}"] = following + ("?" if may_end and alternatives else "")
    return f"{prefix}-next-0", f"{prefix}-after-0"
