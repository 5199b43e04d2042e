"""The scheduler and the cache against a pretend pool, with no model."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from llamabind.engine.prepare.history import cuts
from llamabind.engine.schedule.cache import Cache, Scope
from llamabind.engine.schedule.scheduler import Job, Scheduler


class Pool:
    """Each sequence is a list of (cell, token), and a state that cannot go back if `forgets`."""

    def __init__(self, n_seq, forgets):
        self.n_seq, self.forgets, self.recurrent = n_seq, forgets, forgets
        self.cells, self.state = [[] for _ in range(n_seq)], [()] * n_seq

    def share(self, source, target):
        self.cells[target], self.state[target] = list(self.cells[source]), self.state[source]

    def truncate(self, seq, length):
        assert not (self.forgets and 0 < length < len(self.state[seq]))
        self.cells[seq], self.state[seq] = self.cells[seq][:length], self.state[seq][:length]
        return length

    def snapshot(self, seq, partial):
        return self.state[seq]

    def restore(self, seq, data, partial):
        self.state[seq] = data
        return True


class Harness:
    def __init__(self, n_ctx=4096, parallel=32, forgets=False):
        self.pool, self.n_ctx = Pool(parallel + 2, forgets), n_ctx
        self.scheduler = Scheduler(Cache(self.pool), n_ctx, parallel, 256, 64)
        self.ids, self.evaluated, self.started = itertools.count(), 0, []

    def add(self, tokens, new=1, scope=""):
        job = Job(list(tokens), len(tokens) - 1, Scope(scope))
        job.left = new
        self.scheduler.waiting.append(job)
        return job

    def step(self, chunk=64):
        scheduler, pool = self.scheduler, self.pool
        while job := scheduler.admit():
            self.started.append(job)
        plan = scheduler.plan(chunk)
        size = sum(piece.end - piece.start for piece in plan.values())
        assert 0 < size <= 256
        while len({cell for cells in pool.cells for cell in cells}) + size > self.n_ctx:
            if not scheduler.cache.evict():
                assert scheduler.set_aside()
                return {}
        self.evaluated += size
        for job, piece in plan.items():
            seq, tokens = job.slot.seq, job.tokens[piece.start : piece.end]
            pool.cells[seq] += [(next(self.ids), token) for token in tokens]
            pool.state[seq] += tuple(tokens)
            assert (
                [token for _, token in pool.cells[seq]]
                == list(pool.state[seq])
                == job.tokens[: piece.end]
            )
            scheduler.record(job, piece)
            if piece.n_outputs:
                job.tokens.append(9)
                job.need, job.flowing, job.left = job.need + 1, True, job.left - 1
                if not job.left:
                    scheduler.remove(job)
        return plan

    def run(self):
        for _ in range(5000):
            if not (self.scheduler.active or self.scheduler.waiting):
                return
            self.step()
        raise AssertionError("the jobs did not end")


PROMPT = st.tuples(st.integers(0, 60), st.lists(st.integers(0, 1), min_size=1, max_size=30))


@settings(max_examples=150)
@given(
    st.lists(st.tuples(PROMPT, st.integers(1, 38), st.sampled_from("ab")), max_size=12),
    st.integers(1, 6),
    st.booleans(),
)
def test_every_job_ends_whole_and_starts_in_order(requests, parallel, forgets):
    harness = Harness(128, parallel, forgets)
    jobs = [harness.add([5] * n + tail, new, scope) for (n, tail), new, scope in requests]
    harness.run()
    assert [job.left for job in jobs] == [0] * len(jobs)
    assert list(dict.fromkeys(harness.started)) == jobs
    assert not any(slot.busy for slot in harness.scheduler.cache.slots)


@given(st.booleans())
def test_a_shared_prefix_is_evaluated_once(forgets):
    harness = Harness(forgets=forgets)
    for i in range(32):
        harness.add([1] * 400 + [100 + i] * 5)
    harness.run()
    assert harness.evaluated == 400 + 32 * 5


def test_streams_flow_while_a_long_prompt_is_read():
    harness = Harness()
    stream = harness.add([1], new=99)
    harness.step()
    long = harness.add([2] * 1000)
    for _ in range(10):
        plan = harness.step(chunk=64)
        assert (plan[stream].n_outputs, plan[long].end - plan[long].start) == (1, 64)


def test_the_least_recently_used_goes_first():
    harness, reused = Harness(n_ctx=128, parallel=4), []
    for first in (1, 2, 1, 3, 1, 2):
        job = harness.add([first] * 50)
        harness.run()
        reused.append(job.reused)
    assert reused == [0, 0, 49, 0, 49, 0]


def test_a_growing_chat_keeps_its_cut_for_many_turns():
    chosen = []
    for turns in range(60, 160):
        roles = ["system", *["user", "assistant"] * turns, "user"]
        start, end = next(cuts(roles, [10] * len(roles), 1000))
        assert (start, roles[end]) == (1, "user")
        assert 490 <= 10 * (len(roles) - end + 1) <= 1000
        chosen.append(end)
    assert len(set(chosen)) <= 5


def test_adapters_take_turns():
    harness = Harness()
    jobs = [harness.add([i], new=100) for i in range(6)]
    for i, job in enumerate(jobs):
        job.scope = Scope("", ((str(i % 3), 1.0),))
    for _ in range(30):
        assert len({job.scope for job in harness.step()}) == 1
    assert all(job.left <= 93 for job in jobs)


def test_a_block_stays_whole_and_lets_streams_flow():
    harness = Harness()
    stream = harness.add([1], new=99)
    harness.step()
    job = harness.add([2] * 5 + [-2] * 100 + [-4] * 100 + [3])
    job.blocks = {5: 105, 105: 205}
    plans = [harness.step() for _ in range(5)]
    assert [plan[job][:2] for plan in plans if job in plan] == [
        (0, 5),
        (5, 105),
        (105, 205),
        (205, 206),
    ]
    assert [stream in plan for plan in plans] == [True, False, True, False, True]
