"""Each setting of a checkpoint gives what sentence-transformers gives, or is refused by name."""

import numpy as np
import pytest

import llamabind as lb
from llamabind.files import conversion
from llamabind.files.repository import ModelFolder
from tests import checkpoints
from tests.embed import variants
from tests.embed.variants import CONFIG, GENERIC, MODEL, MODULE, OPTIONS, POOLING, TOKENIZER
from tests.support import reference, rewrite_gguf


def converted(folder, family, changes, **options):
    source = variants.make(folder / "source", family, changes, **options)
    return lb.convert(source, folder / "m.gguf", quantize="F32")


@pytest.mark.parametrize("name", variants.EMBEDDERS)
def test_an_embedder_matches_sentence_transformers(name, tmp_path):
    cases = [case for case in reference("variants") if case.get("embedder") == name]
    assert cases
    with lb.Embedder(converted(tmp_path, *variants.EMBEDDERS[name])) as embedder:
        for case in cases:
            rows = embedder.embed(variants.TEXTS, truncate=True, prompt_name=case["prompt_name"])
            np.testing.assert_allclose(rows[:, :6], case["starts"], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", variants.RERANKERS)
def test_a_reranker_and_a_classifier_match_sentence_transformers(name, tmp_path):
    [case] = (case for case in reference("variants") if case.get("reranker") == name)
    path = converted(tmp_path, "bert", variants.RERANKERS[name], has_head=True)
    pairs = [(variants.QUERY, text) for text in variants.TEXTS]
    with lb.Reranker(path) as reranker, lb.Classifier(path) as classifier:
        scores = reranker.score(variants.QUERY, variants.TEXTS, truncate=True)
        logits = reranker.score(variants.QUERY, variants.TEXTS, truncate=True, normalize=False)
        predicted = [labels["LABEL_0"] for labels in classifier.predict(pairs, truncate=True)]
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, case["scores"], atol=3e-3)
    np.testing.assert_allclose(logits, case["logits"], atol=3e-3)
    np.testing.assert_allclose(predicted, 1 / (1 + np.exp(-np.array(case["logits"]))), atol=1e-3)


def module(kind):
    return {"modules.json": [*variants.modules(2), {"path": "2_Other", "type": f"st.{kind}"}]}


def generic(**keys):
    return GENERIC | {TOKENIZER: keys}


def word_pieces(**keys):
    return generic(model=variants.word_pieces()["model"] | keys)


PLAIN_TEXT = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
REFUSED = {
    "query_length": ("bert", {MODULE: {"query_length": 32}}),
    "config_args": ("bert", {MODULE: {"config_args": {"num_hidden_layers": 0}}}),
    "model_args.is_decoder": ("bert", {MODULE: {"model_args": {"is_decoder": True}}}),
    "transformer_task": ("bert", {MODULE: {"transformer_task": "fill-mask"}}),
    "modality_config": ("qwen3", {MODULE: {"modality_config": PLAIN_TEXT | {"message": {}}}}),
    "is_decoder": ("bert", {CONFIG: {"is_decoder": True}}),
    "max": ("bert", {POOLING: {"pooling_mode": "max"}}),
    "LayerNorm": ("bert", module("LayerNorm")),
    "module_input_name": ("bert", {"2_Normalize/config.json": {"module_input_name": "other"}}),
    "default_prompt_name": ("bert", {MODEL: {"default_prompt_name": "missing"}}),
    "clean_text": ("bert", generic(normalizer=variants.bert_normalizer(clean_text=False))),
    "normalizer to NFKC": ("bert", generic(normalizer={"type": "NFKC"})),
    "pre_tokenizer to Whitespace": ("bert", generic(pre_tokenizer={"type": "Whitespace"})),
    "post_processor": ("bert", generic(post_processor=None)),
    "max_input_chars_per_word": ("bert", word_pieces(max_input_chars_per_word=20)),
    "continuing_subword_prefix": ("bert", word_pieces(continuing_subword_prefix="@@")),
    "BertJapaneseTokenizer": (
        "bert",
        {TOKENIZER: None, OPTIONS: {"tokenizer_class": "BertJapaneseTokenizer"}},
    ),
    "single_word": ("roberta", variants.added(variants.token(300, "six", single_word=True))),
    "add_prefix_space": ("xlm-roberta", {OPTIONS: {"add_prefix_space": False}}),
    "Lowercase": ("xlm-roberta", {TOKENIZER: {"normalizer": {"type": "Lowercase"}}}),
}


def changed_since(folder, version):
    return conversion._changed_since(ModelFolder(folder), version)


@pytest.mark.parametrize("named", REFUSED)
def test_a_setting_that_is_not_applied_is_named(named, tmp_path):
    with pytest.raises(lb.ModelLoadError, match=f"cannot be converted: .*{named}"):
        converted(tmp_path, *REFUSED[named])
    assert changed_since(tmp_path / "source", 3)


@pytest.mark.parametrize("name", variants.EMBEDDERS)
def test_an_earlier_conversion_is_kept_only_if_it_lacks_nothing(name, tmp_path):
    same = ["plain", "byte pairs", "a causal decoder", "dot product and Normalize"]
    same += ["case in a generic tokenizer"]
    assert changed_since(variants.make(tmp_path, *variants.EMBEDDERS[name]), 3) == (
        name not in same
    )


def test_what_version_3_added_and_what_no_version_changed(tmp_path):
    encoder = variants.make(tmp_path / "encoder", "bert", {MODEL: {"truncate_dim": 8}})
    checkpoints.make(tmp_path / "generator")
    assert [changed_since(encoder, version) for version in (1, 2, 3)] == [True, True, False]
    assert not any(changed_since(tmp_path / "generator", version) for version in (1, 2, 3))


@pytest.mark.parametrize("use", [lb.Classifier, lb.Reranker])
@pytest.mark.parametrize("missing", ["classifier", "bert.pooler.dense"])
def test_a_head_with_a_missing_layer_is_refused(use, missing, tmp_path):
    without = [f"{missing}.weight", f"{missing}.bias"]
    path = converted(tmp_path, "bert", {}, has_head=True, without=without)
    with pytest.raises(lb.ModelLoadError, match="of the classification head"):
        use(path)


def test_max_tokens_overrides_a_reranker_s_and_a_classifier_s_limit(tmp_path):
    path = converted(tmp_path, "bert", variants.RERANKERS["a limit"], has_head=True)
    [case] = (case for case in reference("variants") if case.get("reranker") == "plain")
    with lb.Reranker(path) as reranker, pytest.raises(lb.ContextOverflowError, match="takes 24"):
        reranker.score(variants.QUERY, variants.TEXTS)
    with lb.Reranker(path, max_tokens=160) as reranker, lb.Classifier(path, max_tokens=99) as other:
        scores = reranker.score(variants.QUERY, variants.TEXTS)
        assert other.max_tokens == 99
    np.testing.assert_allclose(scores, case["logits"], atol=3e-3)


def test_a_prompt_s_name_is_checked_and_its_tokens_are_counted(tmp_path):
    with lb.Embedder(converted(tmp_path, *variants.EMBEDDERS["prompts"]), max_tokens=9) as embedder:
        assert embedder.prompts == variants.PROMPTS["prompts"] | {"document": ""}
        counts = [embedder.count_tokens("six", prompt_name=n) for n in ("document", None, "query")]
        assert counts == [3, 4, 5]
        # The prompt's [SEP] is one token, and the text's is five.
        assert embedder.count_tokens("[SEP]", prompt_name="passage") == 2 + 2 + 5
        assert embedder.split("six " * 10, prompt_name="query") == ["six " * 5] * 2
        assert len(embedder.embed_tokens("six", prompt_name="query")[0]) == 5
        with pytest.raises(lb.InvalidInputError, match="one of query, document, passage, title"):
            embedder.embed("six", prompt_name="question")
        with pytest.raises(lb.InvalidInputError, match="not both"):
            embedder.embed("six", prompt="a", prompt_name="query")


def test_a_gguf_without_our_keys(tmp_path):
    """As from another converter, or from an earlier version of ours."""
    ours = converted(tmp_path, "bert", variants.added(variants.token(300, "covid-19")))
    theirs = rewrite_gguf(ours, tmp_path / "other.gguf", {"llamabind.added_tokens": None})
    with lb.Embedder(theirs) as embedder:
        assert embedder.model.tokenize("the COVID-19") == [2, 5, 300, 3]
        with pytest.raises(lb.InvalidInputError, match="has no named prompts"):
            embedder.embed("six", prompt_name="query")


@pytest.mark.parametrize("key", ["llamabind.added_tokens", "llamabind.prompts"])
def test_a_damaged_key_is_named(key, tmp_path):
    path = rewrite_gguf(converted(tmp_path, "bert", {}), tmp_path / "bad.gguf", {key: "[1]"})
    with pytest.raises(lb.ModelLoadError, match=key), lb.Embedder(path) as embedder:
        embedder.embed("six")
