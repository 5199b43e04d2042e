"""A time limit counts the work itself, and not what else the process does meanwhile."""

import hashlib
import threading
import time

import pytest

import llamabind as lb
from llamabind.backend.template import Template
from llamabind.chat.reply import reply_parsers
from llamabind.schema import limits, lowering, validation
from tests.support import spell, template


def pause_once(monkeypatch, owner, name, seconds=0.7):
    """Make the next call use CPU time, as it does when it triggers a full collection of a large heap."""
    original = getattr(owner, name)

    def paused(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, paused)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(limits, "reachable"), (validation, "_as_python"), (validation, "_multiple_of")],
)
def test_a_pause_does_not_fail_a_valid_answer(monkeypatch, owner, name):
    schema = {"prefixItems": [{"multipleOf": 2}, {"pattern": r"^\d$"}, {"type": "null"}]}
    pause_once(monkeypatch, owner, name)
    assert validation.first_error([4, "7", None], schema) is None


def test_a_pause_does_not_fail_a_schema_that_needs_a_second_attempt(monkeypatch, shallow):
    schema = {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "maxProperties": 2}
    with lb.Engine(shallow, n_ctx=256, threads=1) as llm:
        pause_once(monkeypatch, lowering, "require_tags")
        answer = llm.generate("A", schema=schema, sampler=spell(shallow, '{"a": 1}'), max_tokens=20)
        assert answer.result().parsed == {"a": 1}


def test_busy_threads_do_not_use_up_the_time_of_a_pattern():
    done, data = threading.Event(), bytes(2**22)

    def burn():
        while not done.is_set():
            hashlib.sha256(data)

    threads = [threading.Thread(target=burn) for _ in range(4)]
    for thread in threads:
        thread.start()
    began = time.thread_time()
    try:
        with pytest.raises(validation.PatternError, match="over the limit"):
            validation.first_error("a" * 80 + "!", {"pattern": "^(a|aa)+$"})
        assert time.thread_time() - began > validation.SECONDS / 2
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_a_pause_does_not_hold_back_a_stream(monkeypatch, shallow):
    weights = shallow._weights
    _, form = Template(weights, template("Qwen-Qwen3-0.6B")).render(
        [{"role": "user", "content": "Hi"}]
    )
    parser = reply_parsers.MarkupParser(weights.vocab, form)
    pause_once(monkeypatch, parser, "_parse", 0.2)
    assert parser.feed_text("One.", None, True).text == "One."
    assert parser.feed_text(" Two.", None, True).text == " Two."
