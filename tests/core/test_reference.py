"""Agreement with transformers and with upstream's fixtures."""

import numpy as np
import pytest

import llamabind as lb
from llamabind.samplers import Greedy
from tests.support import UPSTREAM, log_softmax, reference

SEPARATOR = "\n__ggml_vocab_test__\n"
FIXTURES = sorted((UPSTREAM / "models").glob("ggml-vocab-*.gguf.inp"))


def test_all_fixtures_are_present():
    assert len(FIXTURES) == 15


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name[11:-9])
def test_token_ids_match_upstream(fixture):
    texts = fixture.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = fixture.with_suffix(".out").read_text("utf-8").splitlines()
    with lb.Model(fixture.with_suffix(""), vocab_only=True) as model:
        for text, line in zip(texts, lines, strict=True):
            assert model.tokenize(text, add_special=False) == list(map(int, line.split()))


@pytest.mark.parametrize("case", reference("generation"), ids=lambda case: case["prompt"])
def test_generation_matches_transformers(smol, case):
    tokens, n_prompt = case["tokens"], case["n_prompt"]
    assert smol.tokenize(case["prompt"]) == tokens[:n_prompt]
    with smol.context(n_ctx=256) as ctx, smol.sampler(Greedy()) as sampler:
        ctx.decode(tokens[:n_prompt])
        for expected in tokens[n_prompt:]:
            assert ctx.sample(sampler) == expected
            ctx.decode([expected])

        ctx.memory.clear()
        assert "".join(ctx.stream(case["prompt"], max_tokens=24)) == case["text"]


@pytest.mark.parametrize("case", reference("generation"), ids=lambda case: case["prompt"])
def test_log_probabilities_match_transformers(smol, case):
    tokens = case["tokens"]
    with smol.context(n_ctx=256) as ctx:
        batch = lb.Batch()
        rows = batch.add(tokens[:-1], logits="all")
        ctx.decode(batch)
        ours = [log_softmax(ctx.logits(row))[tokens[row + 1]] for row in rows]
    np.testing.assert_allclose(ours, case["logprobs"], atol=0.01)
