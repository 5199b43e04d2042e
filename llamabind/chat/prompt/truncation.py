"""Chooses which messages to drop from a conversation that has outgrown the context."""

import bisect
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, pairwise

from llamabind.chat.prompt.messages import Message

Cut = tuple[int, int]  # a range of messages
_MARKUP = 3  # the fewest tokens that a template adds to a turn
_MIN_BLOCK = 1 << 18  # characters


def choose(
    messages: list[Message], budget: int, size: Callable[[str], int], length: Callable[[Cut], int]
) -> Cut:
    """Choose the messages to drop. `size` counts a text's tokens, and `length` the prompt's after a cut."""
    roles, texts = [m["role"] for m in messages], list(map(_text_of, messages))
    sizes = measure(roles, list(map(len, texts)), lambda i: size(texts[i]) + _MARKUP, budget)
    if sum(sizes) <= 2 * budget and length((0, 0)) <= budget:
        return 0, 0
    # The sizes leave out tools, reasoning, images and most markup, so cuts can be too far apart.
    for steps in (2, 8, 32, 128):
        ranges = list(cuts(roles, sizes, budget, within_calls(messages), steps)) or [(0, 0)]
        first = bisect.bisect(ranges, False, hi=len(ranges) - 1, key=lambda c: length(c) <= budget)
        least = length(ranges[-1])
        if 3 * (length(ranges[first]) - least) >= budget - least:
            break
    return ranges[first]


def measure(
    roles: Sequence[str], lengths: Sequence[int], size_of: Callable[[int], int], budget: int
) -> list[int]:
    """Compute `sizes` for `cuts`. Messages too old to be kept get 0, which saves tokenizing them.

    Measuring goes back to the start of a block of text. Blocks are counted from the start of the chat, so a growing
    chat is measured from the same message, and keeps the same cuts, for many turns.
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


def _text_of(message: Message) -> str:
    """Return the part of a message that every template includes."""
    calls = message.get("tool_calls", ())
    values = [value for call in calls for value in call["function"]["arguments"].values()]
    return " ".join([message["content"], *map(str, values)])


def within_calls(messages: Sequence[Message]) -> set[int]:
    """Return the indexes at which a cut would separate a call from its result."""
    called: dict[str, int] = {}
    reach = list(range(len(messages)))  # for each message, the index of its last result
    for index, message in enumerate(messages):
        called |= dict.fromkeys((call["id"] for call in message.get("tool_calls", ())), index)
        if message["role"] == "tool":
            reach[called.get(message.get("tool_call_id", ""), index)] = index
    return {index for index, furthest in enumerate(accumulate(reach, max), 1) if furthest >= index}


def cuts(
    roles: Sequence[str],
    sizes: Sequence[int],
    budget: int,
    barred: Collection[int] = (),
    steps: int = 2,
) -> Iterator[Cut]:
    """Yield ranges of messages to try with `without`, shortest first. `sizes` may be too low, but never too high.

    Leading system messages are kept. A range ends at a user message. It may also end at a round of tool calls, in
    the last turn or in one that is too long to keep whole. There are `steps` cuts for each `budget` of tokens, counted
    from the start, so a growing chat keeps the same cut, and therefore its cached prefix, for many turns.
    """
    first = _first_turn(roles)
    totals = [0, *accumulate(sizes)]
    room = budget - totals[first]
    ends = [i for i in range(first + 1, len(roles)) if i not in barred]
    turns = [i for i in ends if roles[i] == "user"]

    def spaced(previous: int, candidates: list[int], keeps_last: bool) -> Iterator[int]:
        for end in candidates:
            if keeps_last and end == candidates[-1]:
                yield end
            elif totals[end] - totals[previous] >= room // steps:
                previous = end
                if totals[-1] - totals[end] <= room:
                    yield end

    found = list(spaced(first, turns, True))
    for start, stop in pairwise([first, *turns, len(roles)]):
        if stop == len(roles) or totals[stop] - totals[start] > room:
            inside = (i for i in range(start + 1, stop) if i not in barred)
            rounds = [i for i in inside if (roles[i - 1], roles[i]) == ("tool", "assistant")]
            found += spaced(start, rounds, stop == len(roles))
    return ((first, end) for end in sorted(found))


def without(messages: list[Message], start: int, end: int) -> list[Message]:
    """Drop a range of messages. If it ends among rounds of tool calls, keep the user message that started them."""
    asked = [message for message in messages[start:end] if message["role"] == "user"]
    kept = asked[-1:] if messages[end]["role"] != "user" else []
    return messages[:start] + kept + messages[end:]
