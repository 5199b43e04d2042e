"""Where to cut a conversation that has outgrown the context. Pure logic."""

from collections.abc import Iterator, Sequence
from itertools import accumulate


def cuts(roles: Sequence[str], sizes: Sequence[int], budget: int) -> Iterator[tuple[int, int]]:
    """Ranges of messages to try dropping, shortest first. `sizes` may be too low, never too high.

    Leading system messages stay, and what is kept starts with a user's turn. Cuts are half a budget
    apart and depend only on what precedes them, so a growing chat keeps the same one, and with it
    its cached prefix, for many turns.
    """
    first = next(
        (i for i, role in enumerate(roles) if role not in ("system", "developer")), len(roles)
    )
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
