"""What the server tells the scheduler about a request."""

import httpx
import pytest

from tests.support import worker_of

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("chat/completions", {"messages": MESSAGES, "max_tokens": 1}),
        ("completions", {"prompt": "Hi", "max_tokens": 1}),
        ("responses", {"input": "Hi", "max_output_tokens": 1}),
        ("messages", {"messages": MESSAGES, "max_tokens": 1}),
    ],
)
def test_a_key_is_one_caller_whatever_it_sends(service, monkeypatch, route, body):
    worker, tickets = worker_of(service.chat), []
    submit = worker.submit
    monkeypatch.setattr(worker, "submit", lambda task: tickets.append(task.ticket) or submit(task))

    def ask(key, **fields):
        sent = {"model": "chat", **body, **fields}
        return httpx.post(
            f"{service.url}/v1/{route}", json=sent, headers={"x-api-key": key}, timeout=60
        )

    ask("bob")
    ask("ann", priority=-3)
    for fields in ({"cache_salt": "x"}, {"cache_prompt": False}, {"caller": "x", "user": "x"}):
        ask("ann", **fields)
    assert [ticket.priority for ticket in tickets] == [0, -3, 0, 0, 0]
    bob, *ann = (ticket.caller for ticket in tickets)
    assert len(set(ann)) == 1
    assert bob not in ann
    assert ask("ann", priority="high").status_code == 400
