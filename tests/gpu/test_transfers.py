"""What crosses from the GPU to the host must not grow with the context."""

import gguf
import numpy as np
import pytest

import llamabind as lb
from llamabind.backend.runner import Runner
from tests.support import (
    PLAIN_TEMPLATE,
    TOLERANCE,
    picture,
    random_adapter,
    random_projector,
    rewrite_gguf,
    tiny_path,
    trained_longer,
)

LLAMA = tiny_path("llama")
DEPTHS = (300, 1500)


def costs_of_steps(gpu, llm, **options):
    """For each depth: what four more tokens cost, behind a prompt that is cached."""
    costs = []
    for depth in DEPTHS:
        prompt = [5 + i % 100 for i in range(depth)]

        def work(prompt=prompt):
            llm.generate(prompt, max_tokens=4, temperature=0, **options).result()

        work()
        costs.append(gpu.cost_of(work))
    return costs


@pytest.mark.parametrize("options", [{"ignore_eos": True}, {"regex": "[a-z ]{500}"}], ids=str)
def test_a_step_copies_one_row_of_logits(gpu, shallow, options):
    with lb.Engine(shallow.path, n_ctx=2048, cache_ram=0) as llm:
        near, deep = costs_of_steps(gpu, llm, **options)
    assert near == deep
    assert near[:2] == (4, 4 * 4 * shallow.n_vocab)


def test_a_strong_adapter_has_only_new_cells_checked(gpu, tmp_path):
    adapters = {"a": random_adapter(tmp_path / "a", LLAMA, "attn_v", 0.01)}
    with lb.Engine(
        trained_longer("llama", tmp_path), n_ctx=2048, cache_ram=0, adapters=adapters
    ) as llm:
        near, deep = costs_of_steps(gpu, llm, adapter={"a": 20}, ignore_eos=True)
    assert near == deep


def seeing(path, folder, change=lambda projector: projector, **options):
    width = next(v for k, v in lb.inspect(path).metadata.items() if k.endswith("embedding_length"))
    projector = change(random_projector(folder / "p.gguf", width))
    return lb.Engine(path, n_ctx=2048, projector=projector, chat_template=PLAIN_TEMPLATE, **options)


def look(llm, text, shade):
    content = [{"type": "text", "text": text}, picture(shade), {"type": "text", "text": "?"}]
    return llm.chat([{"role": "user", "content": content}], max_tokens=1).result()


@pytest.mark.parametrize("flash_attention", [None, False])
def test_an_image_has_only_its_own_cells_checked(gpu, shallow, tmp_path, flash_attention):
    costs = []
    for depth in DEPTHS:
        with seeing(shallow.path, tmp_path, cache_ram=0, flash_attention=flash_attention) as llm:
            text = " the" * depth
            look(llm, text, 0)
            costs.append(gpu.cost_of(lambda: look(llm, text, 255)))  # noqa: B023
    assert costs[0] == costs[1]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mamba", "lfm2"])
def test_an_image_that_overflows_the_cache_is_still_found(gpu, tmp_path, kind):
    def poison(projector):
        for tensor in gguf.GGUFReader(projector, "r+").tensors:
            if tensor.name == "mm.input_projection.weight":
                tensor.data[...] = float("nan")
        return projector

    with seeing(tiny_path(kind), tmp_path, poison) as llm:
        expected = llm.generate([5, 6, 7], max_tokens=4, temperature=0, cache=False).result()
        with pytest.raises(lb.NativeError, match="not finite"):
            look(llm, "a long text before the image " * 20, 0)
        assert (
            llm.generate([5, 6, 7], max_tokens=4, temperature=0).result().tokens == expected.tokens
        )


def test_images_of_one_size_are_encoded_together(gpu, tmp_path, monkeypatch):
    def with_batches(projector):
        """Gemma 4's other encoder, which takes several images at once."""
        patches = np.random.default_rng(0).normal(0, 0.1, (32, 3, 16, 16)).astype(np.float32)
        unused = ["v.patch_embd.bias"]
        unused += [f"v.patch_norm.{i}.{part}" for i in (1, 2, 3) for part in ("weight", "bias")]
        tensors = {"v.patch_embd.weight": patches} | dict.fromkeys(unused)
        keys = {"clip.vision.projector_type": "gemma4v"}
        return rewrite_gguf(projector, tmp_path / "batches.gguf", keys, tensors)

    batches, step_block = {}, Runner.step_block

    def record(self, seq, pos, block):
        self.encode([block])
        batches[self._embeddings] = len(self._encoded)
        step_block(self, seq, pos, block)

    monkeypatch.setattr(Runner, "step_block", record)
    path, logprobs = trained_longer("llama", tmp_path), []
    messages = [{"role": "user", "content": [picture(0), picture(120), picture(250)]}]
    for device, expected in [("cuda", [3]), ("cpu", [1, 1, 1])]:
        batches.clear()
        with seeing(path, tmp_path, with_batches, device=device, threads=1) as llm:
            result = llm.chat(messages, max_tokens=3, temperature=0, logprobs=1).result()
        assert list(batches.values()) == expected
        logprobs.append([token.logprob for token in result.logprobs])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=TOLERANCE)
