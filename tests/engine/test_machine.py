"""One state machine over a real `Engine`: briefly here, and at length in `make soak`.

The worker runs a step only when a rule lets it, so that a rule can act between any two steps, or
within one. Whatever happens to the others, each answer must be a lone fresh context's:
bit for bit where docs/determinism.md promises that, and within a tolerance elsewhere.
"""

import contextlib
import itertools
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import llamabind as lb
from llamabind.engine.cache import tier_manager
from llamabind.engine.cache.saved import Speed
from llamabind.engine.speculation.planner import DraftPlanner
from llamabind.engine.tasks.choices import probabilities
from tests.engine.cache.test_prefix_cache import error_of
from tests.engine.speculation.test_mtp import counting_model
from tests.engine.test_harm import Interposer
from tests.support import (
    MEMORY_KINDS,
    TOLERANCE,
    engine_logprob,
    fresh_logits,
    is_exact,
    prepared,
    random_adapter,
    tiny_path,
    until,
    worker_of,
)

LONGEST_PROMPT = 200
LONGEST_RESUMED = 255  # with one more token, this is the tiny models' trained length
LABELS = ["yes", "no", "it depends on the weather", "it depends on the tide", "perhaps not"]
WITH_MTP = "qwen35 with MTP layers"
WITH_EXPERTS = "llama with experts"
ANY = st.integers(0, 999)


class Gate:
    """Stands in front of the runner's steps."""

    def __init__(self, runner):
        self.open, self.permits = False, 0
        self._step, runner.step = runner.step, self.step

    def step(self, *arguments):
        while not (self.open or self.permits):
            time.sleep(0.0002)
        sampled = self._step(*arguments)
        self.permits = max(0, self.permits - 1)
        return sampled

    @contextlib.contextmanager
    def opened(self):
        self.open = True
        yield
        self.open = False


class Asked(NamedTuple):
    generation: lb.Generation
    chat: int | None
    prompt: list[int]
    options: dict
    chunks: list


class Requests(RuleBasedStateMachine):
    def __init__(self, model, folder, compared, has_mtp):
        super().__init__()
        self.has_mtp = has_mtp
        self.model, self.folder, self.compared = model, folder, compared
        self.llm, self.asked, self.cancelled = None, [], set()

    @initialize(
        n_ctx=st.sampled_from([2048, 512]),
        parallel=st.sampled_from([4, 2, 6]),
        drafts=st.sampled_from([False, "ngram", "model"]),
        tiers=st.sampled_from(["ram", "disk", "both", "none"]),
        n_ubatch=st.sampled_from([None, 32]),
        seed=ANY,
    )
    def begin(self, n_ctx, parallel, drafts, tiers, n_ubatch, seed):
        self.random = np.random.default_rng(seed)
        speculate = self.model.path if drafts == "model" else drafts
        self.llm = lb.Engine(
            self.model,
            n_ctx=n_ctx,
            max_parallel=parallel,
            speculate="mtp" if self.has_mtp else speculate,
            n_ubatch=n_ubatch,
            threads=1,
            cache_ram=None if tiers in ("ram", "both") else 0,
            cache_dir=self.folder / "prefixes" if tiers in ("disk", "both") else None,
        )
        self.gate = Gate(worker_of(self.llm).runner)
        self.interposer = Interposer(worker_of(self.llm).runner)
        shared = self.tokens(20)
        self.chats = [shared + self.tokens(10) for _ in range(4)]
        # As in an engine that has run for a while, slots are not taken in the order of their ids.
        for slot in worker_of(self.llm).cache.slots[:4]:
            slot.used = -int(self.random.integers(1, 99))
        for chat in range(4):
            self.ask(chat, 2)
            self.rest()

    def teardown(self):
        if self.llm:
            try:
                self.continue_what_is_cached()
                self.return_to_what_was_pushed_out()
                stats = self.llm.stats()
                self.compared.update(ram=stats.ram_hits, disk=stats.disk_hits)
            finally:
                self.gate.open = True
                self.llm.close()

    def tokens(self, count):
        return self.random.integers(0, 128, count).tolist()

    def ask(self, chat, more, back=0, **options):
        history = self.chats[chat][: max(1, len(self.chats[chat]) - back)]
        if len(history) + more > LONGEST_PROMPT:
            history = history[:25]
        prompt = history + self.tokens(more)
        options = {"max_tokens": 3, "logprobs": 5, "cache": "ab"[chat % 2]} | options
        generation = self.llm.generate(prompt, seed=len(prompt), **options)
        self.asked.append(Asked(generation, chat, prompt, options, []))
        return generation

    @property
    def live(self):
        return [asked for asked in self.asked if not asked.generation.done]

    def cancel(self, generations):
        for generation in generations:
            self.cancelled.add(generation)
            generation.cancel()

    @rule(
        chat=st.integers(0, 3),
        more=st.sampled_from([2, 20, 60]),
        back=st.sampled_from([0, 0, 1, 5, 40]),
        length=st.sampled_from([3, 12, 40]),
        style=st.sampled_from([{}, {"cache": False}, {"logit_bias": {5: 50, 6: 50}}]),
        priority=st.sampled_from([0, -1, 1]),
        caller=st.sampled_from(["", "", "other"]),
    )
    def submit(self, chat, more, back, length, style, priority, caller):
        self.ask(chat, more, back, max_tokens=length, priority=priority, caller=caller, **style)

    @rule(milliseconds=st.sampled_from([0, 1, 5, 20]), chat=st.integers(0, 3))
    def submit_with_a_timeout(self, milliseconds, chat):
        self.ask(chat, 100, max_tokens=40, timeout=milliseconds / 1000)

    @rule(chat=st.integers(0, 3), cache=st.sampled_from([False, "a"]))
    def submit_choices(self, chat, cache):
        self.ask(chat, 3, choices=LABELS, max_tokens=None, cache=cache)

    @rule(chat=st.integers(0, 3), more=st.sampled_from([2, 150]))
    def submit_what_gives_nan(self, chat, more):
        self.ask(chat, more, adapter="overflowing")

    @rule()
    def fill_the_kv_cache(self):
        for chat in range(4):
            self.ask(chat, 110, back=999, max_tokens=40)

    @precondition(lambda self: self.asked)
    @rule(steps=st.sampled_from([1, 2, 5, 15]))
    def run(self, steps):
        self.gate.permits = steps
        until(lambda: not self.gate.permits or not self.live, pause=0.001)
        self.gate.permits = 0

    @precondition(lambda self: self.asked)
    @rule(which=ANY)
    def stream(self, which):
        asked = self.asked[which % len(self.asked)]
        with self.gate.opened(), contextlib.suppress(lb.Error, StopIteration):
            asked.chunks.append(next(asked.generation))

    @precondition(lambda self: self.asked)
    @rule(which=ANY)
    def cancel_between_steps(self, which):
        self.cancel([self.asked[which % len(self.asked)].generation])

    @rule(spared=st.sampled_from([0, 0, 1]), node=st.integers(2, 80))
    def cancel_early_and_late_in_a_step(self, spared, node):
        self.cancel_within_a_step(0, 1)
        self.cancel_within_a_step(spared, node)

    def cancel_within_a_step(self, spared, node):
        self.rest()
        # Neighbouring sequences run in one pass, even on a recurrent model.
        held = self.cached()
        first = self.random.choice([seq for seq in held if seq + 1 in held] or [0])
        # This holds the worker at the gate, so that the others arrive in time for one step.
        holder = self.llm.generate([1], max_tokens=1, cache=False)
        until(lambda: self.llm.stats().active, pause=0.001)
        victims = [self.resume(*held[seq], more=30) for seq in (first, first + 1) if seq in held]
        prepared(victims)
        self.gate.permits = 1
        holder.result()
        self.interposer.after(node, lambda: self.cancel(victims[spared:]))
        self.continue_what_is_cached()

    @rule()
    def save_and_load_the_cache(self):
        with self.gate.opened():
            self.llm.save_cache(self.folder / "cache")
            self.llm.load_cache(self.folder / "cache")

    @rule()
    def return_to_what_was_pushed_out(self):
        self.rest()
        worker, held = worker_of(self.llm), self.cached()
        worker.call(lambda: list(iter(worker.cache.evict, False)))
        for tokens, scope in list(held.values())[:3]:
            self.resume(tokens, scope, more=2)
        self.rest()

    def continue_what_is_cached(self):
        """Damage to an idle sequence shows only when it is used again."""
        self.rest()
        for tokens, scope in self.cached().values():
            self.resume(tokens, scope, more=1)
            self.rest()

    def cached(self):
        """The tokens and scope of the latest sequences, by their ids."""
        slots = sorted(worker_of(self.llm).cache.slots, key=lambda slot: -slot.used)[:8]
        return {
            slot.seq: (list(slot.tokens), slot.scope.name)
            for slot in slots
            if 0 < len(slot.tokens) < LONGEST_RESUMED and not slot.scope.adapter_set
        }

    def resume(self, tokens, scope, more):
        prompt = (tokens + self.tokens(more))[:LONGEST_RESUMED]
        options = {"max_tokens": 1, "logprobs": 5, "cache": scope}
        generation = self.llm.generate(prompt, seed=0, **options)
        self.asked.append(Asked(generation, None, prompt, options, []))
        return generation

    def rest(self):
        worker = worker_of(self.llm)
        with self.gate.opened():
            while self.asked:
                self.check(self.asked.pop(0))
            stats = self.llm.stats()
            assert (stats.active, stats.queued) == (0, 0)
            until(lambda: worker.call(self.nothing_is_left), patience=5, pause=0.001)

    def nothing_is_left(self):
        worker = worker_of(self.llm)
        if worker.scheduler.active or worker.scheduler.waiting:
            return False
        for slot in worker.cache.slots:
            assert not slot.busy
            assert not (slot.tokens and slot.scope.private)
            assert worker.runner.length(slot.seq) == len(slot.tokens)
        return True

    def check(self, asked):
        try:
            result = asked.generation.result()
        except lb.CancelledError as error:
            assert asked.generation in self.cancelled
            result = error.partial
        except lb.DeadlineError as error:
            assert "timeout" in asked.options
            result = error.partial
        except lb.NativeError:
            assert "adapter" in asked.options
            return
        else:
            assert "adapter" not in asked.options
            if "choices" in asked.options:
                self.check_choices(asked.prompt, result)
            else:
                assert len(result.tokens) == asked.options["max_tokens"]
        streamed = tuple(token for chunk in asked.chunks for token in chunk.tokens)
        assert result.tokens[: len(streamed)] == streamed
        if result.tokens:
            allowed = 0 if is_exact(self.model) else TOLERANCE
            assert error_of(self.model, asked.prompt, result) <= allowed
            self.compared["answers"] += 1
        if result.finish_reason and asked.options["cache"] and asked.chat is not None:
            self.chats[asked.chat] = [*asked.prompt, *result.tokens]

    def check_choices(self, prompt, result):
        labels = [self.model.tokenize(label, add_special=False) for label in LABELS]
        totals = [
            sum(map(engine_logprob, fresh_logits(self.model, prompt, tokens), tokens))
            for tokens in labels
        ]
        if is_exact(self.model):
            assert list(result.choice_probs.values()) == probabilities(labels, totals)
        expected = np.array(totals) - np.logaddexp.reduce(totals)
        reported = np.log([result.choice_probs[label] for label in LABELS])
        np.testing.assert_allclose(reported, expected, atol=4 * TOLERANCE)


def run_machine(kind, folder, monkeypatch, examples, steps, **load):
    lengths, has_mtp = itertools.cycle([3, 3, 0, 3, 1, 0, 0]), kind == WITH_MTP
    monkeypatch.setattr(
        DraftPlanner, "length", lambda _, kind, limit, *rest: (min(limit, next(lengths)), 1.0)
    )
    path = tiny_path("llama", "moe") if kind == WITH_EXPERTS else tiny_path(kind)
    if has_mtp:
        path = counting_model(tiny_path("qwen35"), folder / "m.gguf")
    adapter = random_adapter(folder / "a.gguf", path, "attn_v|ffn_up|ssm_in", 1e20)
    monkeypatch.setattr(Speed, "seconds", lambda self, size: 0.0)
    monkeypatch.setattr(tier_manager, "MIN_ON_DISK", 16)
    compared = Counter()
    with lb.Model(path, adapters={"overflowing": adapter}, mtp=has_mtp, **load) as model:
        run_state_machine_as_test(
            lambda: Requests(model, folder, compared, has_mtp),
            # Threads make a failure too unsteady to shrink.
            settings=settings(
                max_examples=examples, stateful_step_count=steps, phases=[Phase.generate]
            ),
        )
    assert compared["answers"] > 10 * examples
    assert compared["ram"] > 0 < compared["disk"]


@pytest.mark.parametrize("kind", [*MEMORY_KINDS, WITH_EXPERTS])
def test_briefly(kind, tmp_path, monkeypatch):
    run_machine(kind, tmp_path, monkeypatch, examples=10, steps=8)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", [*MEMORY_KINDS, WITH_EXPERTS, WITH_MTP])
def test_at_length(kind, tmp_path, monkeypatch):
    run_machine(kind, tmp_path, monkeypatch, examples=40, steps=30)
