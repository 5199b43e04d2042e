"""The worker's own loop, with its scheduler and cache, over a pretend runner and no model."""

import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from llamabind.backend.runner import KVCacheFull, Sampled, SampleRequest, Span
from llamabind.backend.stopping import StopFlag
from llamabind.chat.prompt.truncation import cuts
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.cache.ram import RamTier
from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.fair_queue import Ticket
from llamabind.engine.scheduler import CPU_STEPS
from llamabind.engine.tasks.task import Outcome, Task
from llamabind.engine.worker import Worker


class PretendRunner:
    """Each sequence is a list of (cell, token), and a state that cannot go back if `needs_checkpoints`."""

    n_batch, n_outputs = 256, 64

    def __init__(self, n_ctx, n_seq, needs_checkpoints):
        self.n_ctx, self.n_seq, self.needs_checkpoints, self.recurrent = (
            n_ctx,
            n_seq,
            needs_checkpoints,
            needs_checkpoints,
        )
        self.cells, self.state = [[] for _ in range(n_seq)], [()] * n_seq
        self.stop, self.ids, self.adapter_set = StopFlag(), itertools.count(), ()
        self.steps = []  # the spans of each

    def step(self, spans):
        size = sum(len(span.tokens) for span in spans)
        assert 0 < size <= self.n_batch
        assert sum(max(1, span.n_outputs) for span in spans) <= self.n_outputs
        if len({cell for cells in self.cells for cell in cells}) + size > self.n_ctx:
            raise KVCacheFull
        for seq, pos, tokens, _, _ in spans:
            assert pos == len(self.cells[seq]) == len(self.state[seq])
            self.cells[seq] += [(next(self.ids), token) for token in tokens]
            self.state[seq] += tuple(tokens)
        self.steps.append(spans)
        return [[Sampled(0, 9) for _ in span.sample_requests] for span in spans]

    def step_block(self, seq, pos, block):
        self.step([Span(seq, pos, block.tokens, 0)])

    def sample(self, row, sample_request):
        raise AssertionError("no task here samples twice")

    def adapt(self, adapter_set):
        self.adapter_set = adapter_set

    def moves_idle_states(self, seqs):
        return False

    def share(self, source, target):
        self.cells[target], self.state[target] = list(self.cells[source]), self.state[source]

    def truncate(self, seq, length):
        assert not (self.needs_checkpoints and 0 < length < len(self.state[seq]))
        self.cells[seq], self.state[seq] = self.cells[seq][:length], self.state[seq][:length]
        return length

    def snapshot(self, seq, partial):
        return self.state[seq]

    def restore(self, seq, data, partial):
        self.state[seq] = data
        return True


class Counting(Task):
    """Writes `left` tokens, and checks each time that the runner holds just what came before."""

    def __init__(self, harness, tokens, left, scope):
        super().__init__(list(tokens), len(tokens) - 1, scope, Reply(), None)
        self.harness, self.left = harness, left

    def begin(self):
        self.harness.started.append(self)

    def sample_requests(self, count):
        return [SampleRequest.likeliest()] * count

    def record(self, sampled, resample):
        runner = self.harness.runner
        assert [token for _, token in runner.cells[self.seq]] == self.tokens
        assert (list(runner.state[self.seq]), runner.adapter_set) == (
            self.tokens,
            self.scope.adapter_set,
        )
        self.first_logit, self.decoding, self.left = len(self.tokens), True, self.left - 1
        self.tokens.append(sampled[0].token)
        if not self.left:
            self.outcome = Outcome({"finish_reason": "length"})


class Harness:
    def __init__(self, n_ctx=4096, parallel=32, needs_checkpoints=False, steps=CPU_STEPS):
        self.runner = PretendRunner(n_ctx, parallel + 2, needs_checkpoints)
        self.worker = Worker(
            SimpleNamespace(closed=False), self.runner, parallel, 0, None, steps, RamTier(0), None
        )
        self.jobs, self.started = [], []

    def add(self, tokens, new=1, scope="", adapter_set=(), **standing):
        self.jobs.append(Counting(self, tokens, new, Scope(scope, adapter_set)))
        self.jobs[-1].ticket = Ticket(**standing)
        self.worker.submit(self.jobs[-1])
        return self.jobs[-1]

    def step(self):
        """The range of tokens that the step evaluated, for each job that is still active."""
        self.worker.step()
        for job in self.jobs:
            if job.reply.error:
                raise job.reply.error
        ranges = {s.seq: (s.pos, s.pos + len(s.tokens)) for s in self.runner.steps[-1]}
        return {job: ranges[job.seq] for job in self.jobs if job.slot and job.seq in ranges}

    def run(self):
        for _ in range(5000):
            if all(job.reply.done for job in self.jobs):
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
def test_every_job_ends_whole_and_starts_in_order(requests, parallel, needs_checkpoints):
    harness = Harness(128, parallel, needs_checkpoints)
    jobs = [harness.add([5] * n + tail, new, scope) for (n, tail), new, scope in requests]
    harness.run()
    assert [job.left for job in jobs] == [0] * len(jobs)
    assert list(dict.fromkeys(harness.started)) == jobs
    assert not any(slot.busy for slot in harness.worker.cache.slots)


@given(st.booleans())
def test_a_shared_prefix_is_evaluated_once(needs_checkpoints):
    harness = Harness(needs_checkpoints=needs_checkpoints)
    for i in range(32):
        harness.add([1] * 400 + [100 + i] * 5)
    harness.run()
    assert sum(len(span.tokens) for spans in harness.runner.steps for span in spans) == 400 + 32 * 5


def test_streams_flow_while_a_long_prompt_is_read():
    harness = Harness()
    stream = harness.add([1], new=99)
    harness.step()
    long = harness.add([2] * 1000)
    stream.reply.stream()
    size = CPU_STEPS.beside_streams
    for n in range(7):
        assert harness.step() == {stream: (n + 1, n + 2), long: (n * size, (n + 1) * size)}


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
    jobs = [harness.add([i], new=100, adapter_set=((str(i % 3), 1.0),)) for i in range(6)]
    for _ in range(30):
        assert len({job.scope for job in harness.step()}) == 1
    assert all(job.left <= 93 for job in jobs)


def test_a_block_stays_whole_and_lets_streams_flow():
    harness = Harness()
    stream = harness.add([1], new=99)
    harness.step()
    job = harness.add([2] * 5 + [-2] * 100 + [-4] * 100 + [3], new=9)
    job.attach({token: SimpleNamespace(length=100, tokens=[token] * 100) for token in (-2, -4)})
    plans = [harness.step() for _ in range(5)]
    assert [plan[job] for plan in plans if job in plan] == [
        (0, 5),
        (5, 105),
        (105, 205),
        (205, 206),
    ]
    assert [stream in plan for plan in plans] == [True, False, True, False, True]


def test_a_prompt_and_deep_streams_take_turns_where_attention_would_mix_them():
    def kinds_of_steps(max_mixed_cells):
        harness = Harness(steps=CPU_STEPS._replace(alone=100, max_mixed_cells=max_mixed_cells))
        stream = harness.add([1] * 100, new=50)
        harness.step()
        prompt = harness.add([2] * 400)
        return [(stream in step, prompt in step) for step in (harness.step() for _ in range(3))]

    assert kinds_of_steps(None) == kinds_of_steps(200) == [(True, True)] * 3
    assert kinds_of_steps(50) == [(False, True), (True, False), (False, True)]
