import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pandas as pd
import pytest

import llamabind as lb
from tests.core.test_lifetime import assert_refuses_everything
from tests.embed import texts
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
    texts = [*words[:500], "river " * 248, *words[500:]]
    assert embedder.count_tokens(texts[500]) == 250
    assert_alike(embedder.embed(texts), np.concatenate([embedder.embed(text) for text in texts]))


def test_threads(embedder):
    texts = [f"text number {i} " * (1 + i * 7) for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_alike(np.concatenate(list(pool.map(embedder.embed, texts))), embedder.embed(texts))


def test_the_limit_is_the_checkpoint_s(embedder):
    assert (embedder.dim, embedder.max_tokens, embedder.embed([]).shape) == (384, 256, (0, 384))
    with pytest.raises(lb.ContextOverflowError, match=r"index 1 has 302 .* 256.*max_tokens=512"):
        embedder.embed(["a", "river " * 300])
    assert (embedder.embed("river " * 600, truncate=True) == embedder.embed("river " * 254)).all()
    assert 250 < max(map(embedder.count_tokens, embedder.split("river " * 600))) <= 256
    with pytest.raises(lb.InvalidInputError, match="index 1"):
        embedder.embed(["a", None])


def test_a_long_text_is_cut_as_in_sentence_transformers(embedder):
    rows = np.array([texts.projected(row) for row in embedder.embed(texts.LONG, truncate=True)])
    assert_alike(rows, np.array(reference("long_embeddings")))


def test_a_table_is_refused_and_its_column_is_not(embedder):
    table = pd.DataFrame({"text": ["a", "b"]}, index=["columns", "rows"])
    with pytest.raises(lb.InvalidInputError, match=r"DataFrame\. Pass one of its columns"):
        embedder.embed(table[["text"]])
    assert embedder.embed(table["text"]).shape == (2, 384)


@pytest.mark.parametrize("name", [MINILM, texts.MULTILINGUAL])
def test_an_index_from_the_first_release_can_be_extended(name):
    """The fixture holds what that release gave with default options, in 48 random directions."""
    stored = json.loads((Path(__file__).parent / "first_release.json").read_text())[name]
    with lb.Embedder(f"{name}:F16", max_tokens=512) as embedder:
        rows = embedder.embed(texts.IN_AN_OLD_INDEX, normalize=True)
    assert (np.array([texts.projected(row) for row in rows]) * stored).sum(1).min() > 0.9999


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
