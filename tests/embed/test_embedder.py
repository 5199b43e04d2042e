from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import llamabind as lb
from tests.core.test_lifetime import assert_refuses_everything
from tests.support import reference, rewrite_gguf, tiny_path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def embedder():
    with lb.Embedder(MINILM) as embedder:
        yield embedder


def assert_alike(rows, expected):
    assert (np.sum(rows * expected, axis=1) / np.linalg.norm(expected, axis=1)).min() >= 0.999


@pytest.mark.parametrize("kind", ["", ":F16"])
def test_vectors_match_sentence_transformers(kind):
    cases = reference("embeddings")
    with lb.Embedder(MINILM + kind) as embedder:
        rows = embedder.embed(case["text"] for case in cases)
    assert (rows.dtype, rows.shape) == (np.float32, (len(cases), 384))
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-5)
    assert_alike(rows, np.array([case["vector"] for case in cases]))


def test_packs_match_single_calls(embedder):
    words = [embedder.model.detokenize([token]).strip() for token in range(2000, 3000)]
    texts = [*words[:500], "river " * 398, *words[500:]]
    assert embedder.count_tokens(texts[500]) == 400
    assert_alike(embedder.embed(texts), np.concatenate([embedder.embed(text) for text in texts]))


def test_threads(embedder):
    texts = [f"text number {i} " * (1 + i * 10) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_alike(np.concatenate(list(pool.map(embedder.embed, texts))), embedder.embed(texts))


def test_the_limit(embedder):
    assert (embedder.dim, embedder.max_tokens, embedder.embed([]).shape) == (384, 512, (0, 384))
    with pytest.raises(lb.ContextOverflowError, match=r"index 1 has 602 tokens.* 512"):
        embedder.embed(["a", "river " * 600])
    assert (embedder.embed("river " * 600, truncate=True) == embedder.embed("river " * 510)).all()
    with pytest.raises(lb.InvalidInputError, match="index 1"):
        embedder.embed(["a", None])


def test_options(embedder, capsys):
    assert np.linalg.norm(embedder.embed("a", normalize=False, progress=True)) > 2
    assert "1/1" in capsys.readouterr().err


@pytest.mark.parametrize("pooling", ["last", "mean", "cls"])
def test_a_decoder_embeds(quick, pooling):
    texts = ["The cat sat", "The cat sat down" + " here" * 600, "A dog"]
    with lb.Embedder(quick, pooling=pooling) as embedder:
        rows = embedder.embed(texts)
        assert_alike(rows, np.concatenate([embedder.embed(text) for text in texts]))
    # Only the first token is the same.
    assert (rows[0] @ rows[1] > 0.9999) == (pooling == "cls")


def test_last_token_pooling_is_the_state_that_makes_the_logits(tmp_path):

    source = tiny_path("llama")
    head = next(t.data for t in gguf.GGUFReader(source).tensors if t.name == "output.weight")
    with lb.Embedder(
        rewrite_gguf(source, tmp_path / "m.gguf", {"llama.pooling_type": 3})
    ) as embedder:
        [row] = embedder.embed("some text to embed", normalize=False)
    with lb.Model(source) as model, model.context() as ctx:
        ctx.decode(model.tokenize("some text to embed"))
        assert (
            np.corrcoef(head @ row, ctx.logits())[0, 1] > 0.98
        )  # the head has a bias and a scale too


def test_the_wrong_kind_of_model_is_named(embedder, quick):
    for use in (lb.Engine, lb.Reranker, lb.Model.context):
        with pytest.raises(lb.InvalidInputError, match="is an embedding model"):
            use(embedder.model)
    for use in (lb.Embedder, lb.Reranker):
        with pytest.raises(lb.InvalidInputError, match="is a text generator"):
            use(quick)


def test_closing():
    embedder = lb.Embedder(MINILM)
    model = embedder.model
    embedder.embed("a")
    embedder.close()
    assert model.closed
    assert_refuses_everything(embedder)
