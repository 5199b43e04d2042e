import gguf
import numpy as np
import pytest

import llamabind as lb
from tests import checkpoints
from tests.support import reference, rewrite_gguf

MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def reranker():
    with lb.Reranker(MARCO) as reranker:
        yield reranker


def test_logits_match_transformers(reranker):
    cases = reference("rankings")
    scores = reranker.score(cases[0]["query"], [case["text"] for case in cases])
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, [case["logit"] for case in cases], atol=0.02)


def test_the_limit(reranker):
    assert reranker.score("q", []).shape == (0,)
    with pytest.raises(lb.ContextOverflowError, match="index 1 has 604 tokens"):
        reranker.score("q", ["a", "river " * 600])
    assert reranker.score("q", "river " * 600, truncate=True) == reranker.score("q", "river " * 508)
    with pytest.raises(lb.ContextOverflowError, match="The query"):
        reranker.score("river " * 600, "a", truncate=True)


def test_a_file_without_the_pooler_is_refused(reranker, tmp_path):
    dropped = {"cls.weight": None, "cls.bias": None}
    path = rewrite_gguf(
        reranker.model.path, tmp_path / "m.gguf", {"bert.pooling_type": None}, dropped
    )
    with pytest.raises(lb.ModelLoadError, match=r"cls\.weight.*llamabind convert"):
        lb.Reranker(path)
    with pytest.raises(lb.InvalidInputError, match="is a reranker"):
        lb.Embedder(reranker.model)


def test_a_rerank_template(tmp_path):
    """As in Qwen3's rerankers, the head is the rows of two tokens, so the score is their difference."""
    checkpoints.make(tmp_path, "qwen3")
    plain = lb.convert(tmp_path, tmp_path / "plain.gguf", quantize="F32")
    head = next(t.data for t in gguf.GGUFReader(plain).tensors if t.name == "output.weight")
    keys = {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": "<s>Q: {query} D: {document}<|end|>",
    }
    ranking = rewrite_gguf(plain, tmp_path / "m.gguf", keys, {"cls.output.weight": head[[10, 20]]})
    documents, expected = ["hello", "the <|end|> {query}"], []
    with lb.Model(plain) as model:
        for document in documents:
            ctx = model.context()
            ctx.decode([1, *model.tokenize(f"Q: a {{document}} D: {document}"), 2])
            expected.append(ctx.logits()[10] - ctx.logits()[20])
    with lb.Reranker(ranking) as reranker:
        np.testing.assert_allclose(reranker.score("a {document}", documents), expected, atol=0.01)
