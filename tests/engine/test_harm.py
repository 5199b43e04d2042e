"""What one request does never reaches another."""

import pytest

import llamabind as lb
from llamabind.capi import ffi, lib
from tests.engine.test_cache import P, checked, start
from tests.support import MEMORY_KINDS, random_adapter, tiny_path


class Interposer:
    """Runs a function in the middle of a step, from the callback that asks whether to stop."""

    def __init__(self, runner):
        self._stop, self._nodes_left, self._action = runner.stop, 0, None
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
def test_a_cancel_within_a_step_spares_an_idle_recurrent_state(kind):
    with lb.Model(tiny_path(kind)) as model, lb.Engine(model, n_ctx=2048, threads=1) as llm:
        chats, interposer = {}, Interposer(llm._worker.runner)

        def extend(name, more):
            prompt = chats.get(name, []) + more
            result = checked(model, prompt, start(llm, prompt, max_tokens=2, cache=name))
            chats[name] = [*prompt, *result.tokens]
            return result.usage.cached_tokens

        def arrive():
            generations = [start(llm, chats[name] + P * 2, cache=name) for name in "ab"]
            llm.score([1])  # needs no step, and is prepared after them
            interposer.after(1, lambda: [generation.cancel() for generation in generations])
            return generations

        # Sequences 0 and 1 get the states on either side of sequence 2's.
        for name, first in zip("acb", (0, 10, 20), strict=True):
            llm._worker.cache.slots[1].used = -1 if name == "b" else 99
            extend(name, P[first : first + 20])

        for generation in llm._worker.call(arrive):
            with pytest.raises(lb.CancelledError):
                generation.result()
        held = len(chats["c"]) - 1
        assert extend("c", [1, 2]) == held


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"flash_attention": False}, {"kv_type": "q8_0"}], ids=["f16", "no flash", "q8"]
)
def test_a_step_that_gives_nan_leaves_nothing_behind(kind, options, tmp_path):
    adapter = random_adapter(tmp_path / "a.gguf", tiny_path(kind), "attn_v|ffn_up|ssm_in", 1e20)
    with (
        lb.Model(tiny_path(kind), adapters={"a": adapter}) as model,
        lb.Engine(model, n_ctx=1024, **options) as llm,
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
