"""What one request does never reaches another."""

import gc
import threading
import weakref

import pytest

import llamabind as lb
from llamabind.backend.runner import Stopped
from llamabind.capi._library import ffi, lib
from llamabind.engine.prepare.preparer import Preparer
from llamabind.samplers import Greedy
from tests.engine.cache.test_prefix_cache import P, cached, checked, start
from tests.support import (
    MEMORY_KINDS,
    PLAIN_TEMPLATE,
    TOLERANCE,
    fresh_logprobs,
    log_softmax,
    prepared,
    random_adapter,
    run_python,
    template,
    tiny_path,
    trained_longer,
    until,
    worker_of,
)


class Interposer:
    """Runs a function in the middle of a step, from the callback that asks whether to stop."""

    def __init__(self, runner):
        self._stop, self._nodes_left, self._action = runner.stop.raw, 0, None
        self._callback = ffi.callback("bool(void *)", self._after_node)
        lib.llama_set_abort_callback(runner.raw, self._callback, ffi.NULL)

    def after(self, nodes, action):
        self._action, self._nodes_left = action, nodes

    def _after_node(self, _):
        self._nodes_left -= 1
        if self._nodes_left == 0:
            self._action()
        return bool(self._stop[0])


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "qwen35"])
def test_a_cancel_within_a_step_spares_an_idle_recurrent_state(kind, tmp_path):
    with (
        lb.Model(trained_longer(kind, tmp_path)) as model,
        lb.Engine(model, n_ctx=2048, threads=1) as llm,
    ):
        chats, interposer = {}, Interposer(worker_of(llm).runner)

        def extend(name, more):
            prompt = chats.get(name, []) + more
            result = checked(model, prompt, start(llm, prompt, max_tokens=2, cache=name))
            chats[name] = [*prompt, *result.tokens]
            return result.usage.cached_tokens

        def arrive():
            generations = [start(llm, chats[name] + P * 2, cache=name) for name in "ab"]
            interposer.after(1, lambda: [generation.cancel() for generation in generations])
            return prepared(generations)

        # Sequences 0 and 1 get the states on either side of sequence 2's.
        for name, first in zip("acb", (0, 10, 20), strict=True):
            worker_of(llm).cache.slots[1].used = -1 if name == "b" else 99
            extend(name, P[first : first + 20])

        for generation in worker_of(llm).call(arrive):
            with pytest.raises(lb.CancelledError):
                generation.result()
        held = len(chats["c"]) - 1
        assert extend("c", [1, 2]) == held


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "qwen35"])
def test_an_interrupted_step_leaves_no_state_for_a_new_sequence_to_inherit(kind):
    """Sequence 2's place is empty, and lies among those that the step was to move and to zero."""

    with lb.Model(tiny_path(kind)) as model, model.context(n_ctx=256, n_seq=3, threads=1) as ctx:
        interposer = Interposer(ctx._runner)

        def decode(*seqs):
            batch = lb.Batch()
            for seq in seqs:
                batch.add(P[seq : seq + 20], seq=seq)
            ctx.decode(batch)

        for seq in (0, 2, 1):
            decode(seq)
        ctx.memory.remove(2)
        interposer.after(1, ctx._runner.stop.set)  # as Ctrl-C does
        with pytest.raises(Stopped):
            decode(0, 1)
        ctx.memory.clear()
        for seq in range(3):
            decode(seq)
            [expected] = fresh_logprobs(model, P[seq : seq + 20], [0])
            assert log_softmax(ctx.logits()) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"flash_attention": False}, {"kv_type": "q8_0"}], ids=["f16", "no flash", "q8"]
)
def test_a_step_that_gives_nan_leaves_nothing_behind(kind, options, tmp_path):
    adapter = random_adapter(tmp_path / "a.gguf", tiny_path(kind), "attn_v|ffn_up|ssm_in", 1e20)
    with (
        lb.Model(trained_longer(kind, tmp_path), adapters={"a": adapter}) as model,
        lb.Engine(model, n_ctx=1024, threads=1, **options) as llm,
    ):
        expected = start(llm, P[::-1][:85], cache=False, max_tokens=1).result()
        start(llm, P, max_tokens=1).result()
        for prompt in (P[:30], P * 5):  # the second gives no logits in its first step
            with pytest.raises(lb.NativeError, match="not finite"):
                start(llm, prompt, adapter="a").result()
        assert start(llm, P[::-1][:85], max_tokens=1).result().logprobs[0].logprob == pytest.approx(
            expected.logprobs[0].logprob, abs=0.1
        )
        assert start(llm, [*P, 1], max_tokens=1).result().usage.cached_tokens == len(P)


def test_an_overflow_that_quantized_weights_hide_is_found(tmp_path):
    """Rounding activations for a K-quant turns NaN into 0, so the logits look usable."""
    path = lb.convert(tiny_path("llama"), tmp_path / "m.gguf", quantize="Q4_K_M")
    adapter = random_adapter(tmp_path / "a.gguf", path, "attn_v", 0.15)
    with lb.Engine(path, n_ctx=512, adapters={"a": adapter}) as llm:
        expected = start(llm, P[:85], cache=False).result()
        assert start(llm, P, adapter={"a": 20}, max_tokens=1).result().tokens
        with pytest.raises(lb.NativeError, match="not finite"):
            start(llm, P, adapter={"a": 1e6}).result()
        assert start(llm, P[:85]).result().tokens[:5] == expected.tokens[:5]


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_choices_evict_no_other_prefix(kind):
    labels = [f"this is the label with the number {n}" for n in range(40)]
    with lb.Model(tiny_path(kind)) as model, lb.Engine(model, n_ctx=4096, threads=1) as llm:
        cached(llm, model, P, cache="ann")
        for first in range(5):
            llm.generate([first, *P[:20]], choices=labels).result()
        assert cached(llm, model, P, cache="ann") == len(P) - 1
        again = llm.generate([4, *P[:20]], choices=labels).result()
        assert again.usage.cached_tokens == 20


def paused(llm, resume):
    """A stream that runs until it is cancelled, but at one token for each release of `resume`."""
    return llm.generate([1], sampler=[lambda *_: resume.acquire(timeout=60) and None, Greedy()])


def test_a_cancelled_request_leaves_the_queue_and_frees_its_memory(tmp_path):
    resume = threading.Semaphore(20)
    with (
        lb.Engine(trained_longer("llama", tmp_path), n_ctx=1024) as llm,
        paused(llm, resume) as stream,
    ):
        scheduler = worker_of(llm).scheduler
        large = llm.generate([5] * 1000)
        until(lambda: resume.release() or scheduler.waiting)
        task = weakref.ref(scheduler.waiting[0])
        gc.disable()
        try:
            large.cancel()
            small = llm.generate([7], max_tokens=1)
            until(lambda: resume.release() or small.done or stream.done)
            assert (task(), stream.done) == (None, False)
        finally:
            gc.enable()
            resume.release(1000)


@pytest.mark.parametrize("engine_class", [lb.Engine, lb.IsolatedEngine])
def test_a_stopped_request_keeps_what_nobody_streamed(engine_class, quick):
    with engine_class(quick.path, n_ctx=2048, chat_template=template("Qwen-Qwen3-0.6B")) as llm:
        generation = llm.chat("Tell a story.", ignore_eos=True, temperature=0)
        until(lambda: llm.stats().completion_tokens >= 15)
        generation.cancel()
        with pytest.raises(lb.CancelledError) as caught:
            generation.result()
    partial = caught.value.partial
    assert len(partial.tokens) >= 15
    assert (partial.reasoning + partial.text).split() == quick.detokenize(partial.tokens).split()


def test_a_sampler_function_cannot_wait_for_its_own_engine(tiny, tmp_path):
    def calling(llm, function):
        return llm.generate([1], max_tokens=1, sampler=[lambda *_: function() and None, Greedy()])

    with lb.Engine(tiny) as llm, lb.Engine(tiny) as other:
        for function in (
            lambda: llm.score([1, 2]),
            lambda: llm.save_cache(tmp_path / "cache"),
            lambda: calling(other, lambda: llm.score([1, 2])).result(),
        ):
            with pytest.raises(lb.BusyError, match="sampler function"):
                calling(llm, function).result()
        assert calling(llm, lambda: other.score([1, 2])).result().tokens


def test_slow_preparations_hold_up_neither_others_nor_close(monkeypatch):
    release, prepare, started = threading.Event(), Preparer.prepare, []

    def slow(self, request, reply):
        if request.prompt == [9]:
            started.append(request)
            release.wait(60)
        return prepare(self, request, reply)

    monkeypatch.setattr(Preparer, "prepare", slow)
    llm = lb.Engine(tiny_path("llama"))
    life, prompt = llm.model._life, [9]
    late = llm.generate([9], timeout=0.2)
    copies = [llm.generate(prompt, seed=seed) for seed in range(64)]
    assert llm.generate([1], max_tokens=1).result().tokens
    with pytest.raises(lb.DeadlineError):
        late.result()
    llm.close()
    assert (len(started), all(copy.done for copy in copies)) == (2, True)
    assert (llm._life._freed, life._freed) == (True, False)
    release.set()
    until(lambda: life._freed)


@pytest.mark.parametrize(
    "wait",
    [
        "llm.generate([1], max_tokens=1).result()",
        "llm.save_cache(sys.argv[2])",
        "list(llm.map(['a'], max_tokens=1))",
        "llm.close(drain=True)",
        "asyncio.run(read(llm.generate([1], max_tokens=1)))",
        "asyncio.run(read(llm.map(['a'], max_tokens=1)))",
    ],
)
def test_samplers_that_wait_for_each_other_s_engine_do_not_hang(wait, tmp_path):
    code = f"""
        import asyncio
        from llamabind.samplers import Greedy

        async def read(items):
            return [item async for item in items]

        first, second = (lb.Engine(sys.argv[1], threads=1, chat_template=sys.argv[3]) for _ in 'ab')
        both = threading.Barrier(2)

        def waiting(llm, delay):
            def step(*_):
                both.wait()
                time.sleep(delay)
                try:
                    {wait}
                except lb.BusyError:
                    print("refused")
            return [step, Greedy()]

        for generation in [
            first.generate([1], max_tokens=1, sampler=waiting(second, 0)),
            second.generate([1], max_tokens=1, sampler=waiting(first, 0.2)),
        ]:
            generation.result()
    """
    printed = run_python(code, tiny_path("llama"), tmp_path / "cache", PLAIN_TEMPLATE, timeout=60)
    assert ("refused" in printed) != ("drain" in wait)  # which then drains on a thread of its own
