"""Measures how long a regular expression becomes once its repetitions are expanded."""

import itertools
import re
from collections.abc import Callable

_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\{(\d{1,18})(?:,\d*)?\}|.", re.DOTALL)


def longer_than(limit: int, pattern: str, combine: Callable[[int, int], int]) -> bool:
    """Each repetition counts its minimum number of times, but at least once. `combine` joins two alternatives."""
    outer: list[tuple[int, int]] = []  # `earlier` and `current` of each enclosing group
    earlier = current = 0  # the lengths of this group's finished alternatives, and of the next
    last = 0  # the length of what a repetition would repeat
    for atom in _ATOM.finditer(pattern):
        if atom[0] == "(":
            outer.append((earlier, current))
            earlier = current = last = 0
        elif atom[0] == ")" and outer:
            last = combine(earlier, current)
            earlier, current = outer.pop()
            current += last
        elif atom[0] == "|":
            earlier, current, last = combine(earlier, current), 0, 0
        elif atom[0] == "+" or atom[1]:
            added = last * max(int(atom[1] or 2) - 1, 0)  # `a+` is written out as `aa*`
            current += added
            last += added
        else:
            last = 1
            current += 1
        if combine(earlier, current) > limit:
            return True
    return False


def count_optional(pattern: str) -> int:
    """Count the parts of the pattern that may match nothing."""
    atoms = itertools.pairwise(_ATOM.finditer(pattern))
    return sum(before[0] != "(" and (atom[0] in "?*" or atom[1] == "0") for before, atom in atoms)
