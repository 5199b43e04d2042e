"""Sorts tool results into the order of their calls, because most templates pair them by position."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]


def in_order(messages: list[Message]) -> list[Message]:
    return [message for turn in _turns(messages) for message in _paired(turn)]


def _turns(messages: list[Message]) -> Iterator[list[Message]]:
    """Split the chat before each run of assistant messages. A result is never moved out of its turn."""
    turn: list[Message] = []
    for message in messages:
        if turn and message["role"] == "assistant" != turn[-1]["role"]:
            yield turn
            turn = []
        turn.append(message)
    yield turn


def _paired(turn: list[Message]) -> Iterator[Message]:
    calls = [call for message in turn for call in message.get("tool_calls", ())]
    answers = _answers(calls, [message for message in turn if message["role"] == "tool"])
    placed = set(map(id, answers.values()))
    # Results are not moved ahead of a later assistant text. The chat could then end with that text, and the model
    # would continue it.
    last_text = max(
        (i for i, m in enumerate(turn) if m["role"] == "assistant" and "tool_calls" not in m),
        default=-1,
    )
    due: list[Message] = []
    for index, message in enumerate(turn):
        if "tool_calls" in message:
            own = sorted(message["tool_calls"], key=lambda call: id(call) not in answers)
            yield message | {"tool_calls": own}
            due += [answers[id(call)] for call in own if id(call) in answers]
        elif id(message) not in placed:
            yield message
        if index >= last_text:
            yield from due
            due = []


def _answers(calls: list[Message], results: list[Message]) -> dict[int, Message]:
    """Map `id(call)` to the call's result. Match by call id first, then by tool name, then by position."""
    found: dict[int, Message] = {}
    for keys in (("id", "tool_call_id"), ("name", "name"), None):
        waiting: dict[str, deque[Message]] = defaultdict(deque)
        for call in calls:
            if id(call) not in found:
                waiting[(call | call["function"])[keys[0]] if keys else "any"].append(call)
        left = []
        for result in results:
            key = result.get(keys[1]) if keys else "any"
            if key and waiting[key]:
                found[id(waiting[key].popleft())] = result
            else:
                left.append(result)
        results = left
    return found
