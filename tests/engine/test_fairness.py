"""Who goes first. Waits are counted in steps, over the pretend runner and on the real engine."""

import contextlib
import random
import threading

import pytest

import llamabind as lb
from llamabind.cli.batch import requests
from llamabind.engine.prepare.threads import PreparingThreads
from llamabind.engine.replies.reply import Reply, Status
from llamabind.engine.requests.fair_queue import MAX_DELAYS, Ticket
from llamabind.engine.scheduler import CPU_STEPS
from llamabind.runtime.lifetime import Lifetime
from llamabind.samplers import Greedy
from tests.engine.test_scheduler import Harness
from tests.support import PLAIN_TEMPLATE, prepared, tiny_path, until, worker_of


def steps_to_first_token(harness, job):
    for count in range(1, 1000):
        harness.step()
        if job.decoding:
            return count
    raise AssertionError("it starved")


@pytest.mark.parametrize(
    ("n_ctx", "parallel", "priority"),
    [(8192, 32, 0), (8192, 32, 1), (8192, 4, 1), (8192, 1, 1), (1270, 32, 1)],
    ids=["equal", "room", "no place", "one place", "no cells"],
)
@pytest.mark.parametrize("head_start", [1, 4, 40])
def test_a_short_prompt_is_answered_in_the_next_step(n_ctx, parallel, priority, head_start):
    harness = Harness(n_ctx, parallel)
    for row in range(12):
        harness.add([10 + row] * 300, new=50, priority=priority)
    for _ in range(head_start):
        harness.step()
    assert steps_to_first_token(harness, harness.add([1] * 30, new=3)) == 1
    harness.run()


@pytest.mark.parametrize("needs_checkpoints", [False, True])
def test_a_job_that_gives_up_its_place_evaluates_nothing_twice(needs_checkpoints):
    harness = Harness(parallel=1, needs_checkpoints=needs_checkpoints)
    row = harness.add([2] * 600, new=9, priority=1)
    for first in (3, 4, 5):
        harness.step()
        harness.step()
        chat = harness.add([first] * 5)
        harness.step()
        assert row.reply.status is Status.WAITING
        while not chat.reply.done:
            harness.step()
    harness.run()
    assert sum(len(span.tokens) for spans in harness.runner.steps for span in spans) == 608 + 15


def test_background_work_keeps_steps_short_only_beside_other_work():
    harness = Harness()
    row = harness.add([2] * 2000, priority=1)
    assert harness.step()[row] == (0, 256)
    harness.add([1], new=9)
    assert harness.step()[row] == (256, 256 + CPU_STEPS.beside_streams)


def test_an_urgent_prompt_does_not_wait_for_background_work_to_read_their_prefix():
    harness = Harness()
    for row in range(4):
        harness.add([10 + row] * 900, priority=1)
    harness.step()
    assert steps_to_first_token(harness, harness.add([13] * 50)) == 1


def test_a_flow_of_short_prompts_leaves_a_long_one_a_quarter_of_each_step():
    harness = Harness(n_ctx=16384, parallel=60)
    long = harness.add([1] * 1024, priority=5)
    for step in range(1024 // 64):
        for n in range(6):
            harness.add([10 + 6 * step + n] * 50)
        harness.step()
    assert long.reply.done


def test_priorities_order_admission_and_the_oldest_is_passed_only_so_often():
    harness = Harness(parallel=1)
    last = harness.add([1], priority=10**9)
    urgent = [harness.add([2], priority=-n) for n in range(40)][::-1]
    harness.run()
    assert harness.started[: MAX_DELAYS + 1] == [*urgent[:MAX_DELAYS], last]


def test_the_highest_priority_number_is_preempted_when_the_kv_cache_fills():
    harness = Harness(n_ctx=128)
    older, newer = harness.add([1] * 30, 60, priority=1), harness.add([2] * 30, 60)
    harness.run()
    assert (harness.started.count(older), harness.started.count(newer)) == (2, 1)


def test_a_caller_gets_its_share_whatever_the_priorities_of_another():
    harness = Harness(parallel=4)
    for n in range(32):
        harness.add([10 + n] * 200, new=30, caller="ann", priority=-n)
    harness.step()
    mine = [harness.add([n] * 20, new=30, caller="bob", priority=7) for n in range(4)]
    assert steps_to_first_token(harness, mine[0]) == 1
    for _ in range(20):
        harness.step()
        assert sum(job in mine for job in harness.worker.scheduler.active) == 2


def test_callers_alternate_in_a_single_place():
    harness = Harness(parallel=1)
    for caller in "aaabbbccc":
        harness.add([1], caller=caller)
    harness.run()
    assert "".join(job.ticket.caller for job in harness.started) == "abcabcabc"


@pytest.mark.parametrize("seed", range(30))
def test_every_job_ends_though_more_urgent_ones_never_stop_coming(seed):
    rng = random.Random(seed)
    harness = Harness(160, rng.randint(1, 5), needs_checkpoints=rng.random() < 0.5)

    def add(priority, callers):
        prompt = [5] * rng.randint(0, 60) + rng.choices(range(4), k=rng.randint(1, 40))
        new, scope = rng.randint(1, 20), rng.choice("ab")
        return harness.add(prompt, new, scope, priority=priority, caller=rng.choice(callers))

    first = [add(rng.randint(0, 3), "ab") for _ in range(4)]
    for step in range(3000):
        if all(job.reply.done for job in first):
            break
        while len(harness.worker.scheduler.waiting) < 6 + sum(not j.reply.done for j in first):
            add(-step, ["a", "b", f"new {step}"])
            harness.worker._inbox.get()()
        harness.jobs = [job for job in harness.jobs if not job.reply.done or job.reply.error]
        harness.step()
    assert [job.left for job in first] == [0] * 4
    harness.run()
    assert not any(slot.busy for slot in harness.worker.cache.slots)


def test_preparing_follows_turns_and_priorities(monkeypatch):
    monkeypatch.setattr("llamabind.engine.prepare.threads.PATIENCE", 60)
    life, order, began, release = Lifetime("Test"), [], threading.Event(), threading.Event()
    threads = PreparingThreads(life, "test")
    threads.put(lambda: began.set() or release.wait(), Reply(), -1, Ticket())
    began.wait()
    for n, ticket in enumerate([Ticket(1), Ticket(1), Ticket(0), Ticket(9, "other")]):
        threads.put(lambda n=n: order.append(n), Reply(), n, ticket)
    release.set()
    until(lambda: len(order) == 4)
    life.close()
    assert order == [2, 3, 0, 1]


OPTIONS = {"ignore_eos": True, "seed": 1, "logprobs": 2}


def test_a_chat_beside_a_map_gets_its_token_in_the_next_step_and_changes_no_answer():
    rows, steps, chats = [letter * 60 for letter in "abc"], [], []
    settings = {"chat_template": PLAIN_TEMPLATE, "max_parallel": 1, "threads": 1}
    with lb.Engine(tiny_path("llama"), speculate=False, **settings) as llm:
        alone = [llm.chat(row, max_tokens=6, cache=False, **OPTIONS).result() for row in rows]
        runner = worker_of(llm).runner
        step = runner.step

        def counting(spans):
            steps.append([chat.done for chat in chats])
            if len(steps) == 3:
                chats.extend(prepared([llm.chat("Hi", max_tokens=1)]))
            return step(spans)

        runner.step = counting
        beside = list(llm.map(rows, max_tokens=6, **OPTIONS))
    assert steps[3:5] == [[False], [True]]
    assert [result.tokens for result in beside] == [result.tokens for result in alone]


@pytest.mark.parametrize("engine_class", [lb.Engine, lb.IsolatedEngine])
def test_a_request_passes_those_that_it_outranks(engine_class):
    with engine_class(tiny_path("llama"), max_parallel=2, threads=1) as llm:
        for own in ({"priority": -1}, {"caller": "other", "priority": 1}):
            many = [llm.generate([1, n], ignore_eos=True) for n in range(60)]
            llm.generate([1], max_tokens=1, **own).result()
            assert not many[40].done
            for generation in many:
                generation.cancel()
        for wrong in ({"priority": 0.5}, {"priority": "high"}, {"caller": 3}):
            with pytest.raises(lb.InvalidInputError, match=next(iter(wrong))):
                llm.generate([1], **wrong)


def test_a_batch_carries_columns_named_priority_and_caller_as_data():
    carried, row = {}, {"prompt": "Hi", "Priority": "high", "caller": "Ann"}
    assert requests.read(row, True, None, None, carried).options == {}
    assert carried == {"Priority": "high", "caller": "Ann"}


def test_one_caller_cannot_fill_the_queue_for_the_others(tiny):
    go_on = threading.Event()
    options = {"sampler": [lambda *_: go_on.wait(30) and None, Greedy()], "max_tokens": 1}
    with lb.Engine(tiny, n_ctx=256, threads=1, max_parallel=1, max_queue=3) as llm:
        accepted = []
        for caller in "aaaaabbbcde":
            with contextlib.suppress(lb.OverloadedError):
                accepted.append((caller, llm.generate("Hi", caller=caller, **options)))
        go_on.set()
        assert (
            "".join(caller for caller, generation in accepted if generation.result()) == "aaaabbcd"
        )
