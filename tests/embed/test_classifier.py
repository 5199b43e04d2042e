import numpy as np
import pytest

import llamabind as lb
from tests.embed import texts
from tests.embed.edited import edited
from tests.support import reference


def logits_of(name):
    return np.array([case["logits"] for case in reference("classes") if case["model"] == name])


def probabilities(source):
    with lb.Classifier(source) as classifier:
        rows = classifier.predict(texts.TO_CLASSIFY, truncate=True)
    return list(rows[0]), np.array([list(row.values()) for row in rows])


def test_softmax_matches_transformers():
    labels, ours = probabilities(texts.SENTIMENT)
    theirs = np.exp(logits_of(texts.SENTIMENT))
    assert labels == ["NEGATIVE", "POSITIVE"]
    np.testing.assert_allclose(ours, theirs / theirs.sum(1, keepdims=True), atol=0.01)


def test_one_label_has_a_sigmoid_and_pairs_have_their_segments():
    _, ours = probabilities(texts.CLASSIFIERS[1])
    np.testing.assert_allclose(
        np.log(ours / (1 - ours)), logits_of(texts.CLASSIFIERS[1]), atol=0.03
    )


def test_several_labels_may_hold_and_keep_the_order_of_their_numbers(tmp_path):
    config = {"problem_type": "multi_label_classification", "id2label": {"1": "b", "0": "a"}}
    labels, ours = probabilities(edited(texts.SENTIMENT, tmp_path, {"config.json": config}))
    assert labels == ["a", "b"]
    np.testing.assert_allclose(ours, 1 / (1 + np.exp(-logits_of(texts.SENTIMENT))), atol=0.01)


def test_a_reranker_applies_distilbert_s_relu():
    negative, positive = logits_of(texts.SENTIMENT)[3]
    with lb.Reranker(texts.SENTIMENT) as reranker:
        assert reranker.score(*texts.TO_CLASSIFY[3]) == pytest.approx(positive - negative, abs=0.05)


def test_bad_input_names_its_index():
    with lb.Classifier(texts.CLASSIFIERS[1]) as classifier:
        assert classifier.predict([]) == []
        with pytest.raises(lb.ContextOverflowError, match="index 1 has 802 tokens"):
            classifier.predict(["a", "so so " * 400])
        for item in (None, ("a", 1), ("a", "b", "c")):
            with pytest.raises(lb.InvalidInputError, match="index 0"):
                classifier.predict([item])


def test_a_regression_is_refused(tmp_path):
    config = {"config.json": {"problem_type": "regression"}}
    with pytest.raises(lb.ModelLoadError, match="Use Reranker"):
        lb.Classifier(edited(texts.CLASSIFIERS[1], tmp_path, config))
