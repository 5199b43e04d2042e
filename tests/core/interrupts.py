"""Real Ctrl-Cs at random instants. These run as a process, from test_interrupts.py."""

import contextlib
import random
import signal
import threading

import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import llamabind as lb
import tests.conftest  # noqa: F401  (the seeded settings)
from llamabind.samplers import Dist, Greedy
from tests.support import TOLERANCE, fresh_logprobs, log_softmax, tiny_path, until


class Interrupter:
    """Raises KeyboardInterrupt from a signal's handler, as Ctrl-C does, but after a set time."""

    def __init__(self):
        self._armed = False
        self.caught = []  # kept with their frames, as an interactive session keeps the last
        signal.signal(signal.SIGALRM, self._handle)

    def _handle(self, number, frame):
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt

    def cuts_short(self, work, seconds):
        try:
            self._armed = True
            signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-6))
            work()
            self._armed = False
        except KeyboardInterrupt as error:
            self.caught.append(error)
            return True
        finally:
            self._armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
        return False


def elsewhere(work):
    """On another thread, which a lock that the main thread still held would stop."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join(60)
    [result] = results
    return result


def interrupt_everything(count):
    model = lb.Model(tiny_path("llama"))
    ctx, sampler = model.context(threads=1), model.sampler(lambda *_: None, Dist(1))
    llm = lb.Engine(model, threads=1)
    embedder = lb.Embedder(model, pooling="mean", threads=1)
    interrupter, rng = Interrupter(), random.Random(0)

    def answers():
        ctx.memory.clear()
        ctx.decode([1, 2, 3])
        ctx.sample(sampler)
        result = llm.generate([1, 2, 3], max_tokens=1, logprobs=0, seed=0).result()
        return [*ctx.logits(), result.logprobs[0].logprob, *embedder.embed("Hi")[0]]

    def decode(length):
        ctx.memory.clear()
        ctx.decode([4] * length)

    def make_and_close():
        with model.context(threads=1) as other, model.sampler(Greedy()) as greedy:
            list(other.stream([1], sampler=greedy, max_tokens=1))

    def cancel():
        with llm.generate([1], max_tokens=3) as generation:
            generation.cancel()

    # Each with about the longest that it takes, in seconds.
    calls = [
        (lambda: model.detokenize(model.tokenize("Hello")), 5e-5),
        (lambda: [ctx.sample(sampler) for _ in range(3)], 2e-4),
        (lambda: sampler.accept([1]), 2e-5),
        (lambda: decode(1), 5e-4),
        (lambda: decode(20), 2e-3),
        (lambda: (decode(1), list(ctx.stream([5], max_tokens=2))), 1e-3),
        (lambda: list(llm.generate([1], max_tokens=2)), 2e-3),
        (lambda: llm.score([1, 2]), 1e-3),
        (cancel, 2e-4),
        (lambda: embedder.embed("Hi"), 1e-3),
        (make_and_close, 5e-3),
    ]
    expected, interrupts = answers(), 0
    while interrupts < count:
        decode(1)
        work, seconds = rng.choice(calls)
        if interrupter.cuts_short(work, rng.random() * seconds):
            interrupts += 1
            del interrupter.caught[:-50]
            if interrupts % 25 == 0:
                np.testing.assert_allclose(elsewhere(answers), expected, atol=TOLERANCE)
    until(lambda: llm.stats().active + llm.stats().queued == 0)
    elsewhere(model.close)
    assert model._life._freed
    return interrupts


SEQ = st.integers(0, 3)
# When to interrupt, as a share of about the time that the edit takes.
WHEN = st.none() | st.integers(1, 100).map(lambda percent: percent / 100)


class Edits(RuleBasedStateMachine):
    """An edit happens whole or not at all, and each sequence then continues as a fresh one would."""

    def __init__(self, model, path, interrupter):
        super().__init__()
        self.model, self.path, self.interrupter = model, path, interrupter
        self.ctx = model.context(n_ctx=2048, n_seq=4, n_batch=64, threads=1)
        self.expected = [[], [], [], []]

    @initialize(order=st.permutations(range(4)), seed=st.integers(0, 999))
    def begin(self, order, seed):
        self.random = np.random.default_rng(seed)
        for seq in order:
            self.decode({seq}, 12, None)
        self.ctx.save(self.path)
        self.saved = self.expected

    def teardown(self):
        with self.ctx:
            self.compare()

    def edit(self, work, changes, when, seconds):
        after = [changes.get(seq, tokens) for seq, tokens in enumerate(self.expected)]
        if when is None:
            work()
        cut = when is not None and self.interrupter.cuts_short(work, when * seconds)
        held = [self.ctx.memory.tokens(seq) for seq in range(4)]
        assert held == after or (cut and held == self.expected)
        self.expected = held

    @rule(seqs=st.sets(SEQ, min_size=1), length=st.sampled_from([20, 1, 5]), when=WHEN)
    def decode(self, seqs, length, when):
        batch, changes = lb.Batch(), {}
        for seq in sorted(seqs):
            tokens = self.random.integers(0, 128, length).tolist()
            batch.add(tokens, seq=seq)
            changes[seq] = self.expected[seq] + tokens
        self.edit(lambda: self.ctx.decode(batch), changes, when, 3e-4 + 5e-5 * len(batch))

    @rule(first=st.integers(0, 2), when=st.integers(1, 20))
    def decode_neighbours(self, first, when):
        """They run in one micro-batch, for which llama.cpp moves the recurrent states between them."""
        self.decode({first, first + 1}, 20, when / 50)
        self.compare()

    @rule(seq=SEQ, start=st.integers(0, 40), length=st.integers(1, 40), when=WHEN)
    def remove(self, seq, start, length, when):
        tokens = self.expected[seq]
        start, end = min(start, len(tokens)), min(start + length, len(tokens))
        changes = {seq: tokens[:start] + tokens[end:]}
        self.edit(lambda: self.ctx.memory.remove(seq, start, end), changes, when, 1e-4)

    @rule(source=SEQ, offset=st.integers(1, 3), end=st.integers(1, 80), when=WHEN)
    def copy(self, source, offset, end, when):
        target, tokens = (source + offset) % 4, self.expected[source][:end]
        self.edit(
            lambda: self.ctx.memory.copy(source, target, len(tokens)), {target: tokens}, when, 1e-4
        )

    @rule(seq=SEQ, when=WHEN)
    def keep(self, seq, when):
        changes = {other: [] for other in range(4) if other != seq}
        self.edit(lambda: self.ctx.memory.keep(seq), changes, when, 1e-4)

    @rule()
    def save(self):
        self.ctx.save(self.path)
        self.saved = self.expected

    @rule(when=WHEN)
    def load(self, when):
        self.edit(lambda: self.ctx.load(self.path), dict(enumerate(self.saved)), when, 2e-3)

    @rule()
    def compare(self):
        for seq in range(4):
            self.decode({seq}, 1, None)
            [row] = fresh_logprobs(self.model, self.expected[seq], [0])
            np.testing.assert_allclose(log_softmax(self.ctx.logits()), row, atol=TOLERANCE)


def run_edits(kind, path, examples):
    interrupter = Interrupter()
    with contextlib.closing(lb.Model(tiny_path(kind))) as model:
        run_state_machine_as_test(
            lambda: Edits(model, path, interrupter),
            settings=settings(
                max_examples=examples, stateful_step_count=15, phases=[Phase.generate]
            ),
        )
    return len(interrupter.caught)
