"""Where to cut a conversation that has outgrown the context. Pure logic."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

_MIN_BLOCK = 1 << 18  # characters


def measure(
    roles: Sequence[str], lengths: Sequence[int], size_of: Callable[[int], int], budget: int
) -> list[int]:
    """The `sizes` for `cuts`, with 0 for old messages that cannot be kept, so that they cost nothing.

    Measuring goes back to the start of a block of text. Blocks are counted from the chat's start,
    so a growing chat is measured from the same message, and keeps its cuts, for many turns.
    """
    first = _first_turn(roles)
    block = max(_MIN_BLOCK, 16 * budget)
    starts = [0, *accumulate(lengths)]
    sizes = [0] * len(roles)
    total = 0
    for i in [*range(first), *reversed(range(first, len(roles)))]:
        sizes[i] = size_of(i)
        total += sizes[i]
        if total > 2 * budget and (i < first or starts[i] // block > starts[i - 1] // block):
            break
    return sizes


def _first_turn(roles: Sequence[str]) -> int:
    return next(
        (i for i, role in enumerate(roles) if role not in ("system", "developer")), len(roles)
    )


def cuts(roles: Sequence[str], sizes: Sequence[int], budget: int) -> Iterator[tuple[int, int]]:
    """Ranges of messages to try dropping, shortest first. `sizes` may be too low, never too high.

    Leading system messages stay, and what is kept starts with a user's turn. Cuts are half a budget
    apart and depend only on what precedes them, so a growing chat keeps the same one, and with it
    its cached prefix, for many turns.
    """
    first = _first_turn(roles)
    totals = [0, *accumulate(sizes)]
    room = budget - totals[first]
    turns = [i for i in range(first + 1, len(roles)) if roles[i] == "user"]
    previous = first
    for turn in turns:
        if turn == turns[-1]:
            yield first, turn
        elif totals[turn] - totals[previous] >= room // 2:
            previous = turn
            if totals[-1] - totals[turn] <= room:
                yield first, turn
