"""What upstream's scripts convert, against transformers. Run `make test-transformers`."""

import numpy as np
import pytest

import llamabind as lb
from llamabind.files import converter
from tests.embed import texts, variants
from tests.embed.edited import copied
from tests.embed.test_settings import MINILM
from tests.support import SMOL, reference

pytestmark = pytest.mark.slow
TEXT = "The ferry to the island leaves at six, and takes forty minutes."


def scores(model, tokens):
    import torch

    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    return np.array([logprobs[i, token] for i, token in enumerate(tokens[1:])])


def test_gpt2(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "openai-community/gpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    with lb.Engine(lb.convert(name, tmp_path / "m.gguf"), n_ctx=256) as llm:
        assert llm.score(TEXT) == pytest.approx(
            scores(AutoModelForCausalLM.from_pretrained(name), tokens), abs=0.05
        )


def test_an_encoder_keeps_its_settings_and_its_head(tmp_path, monkeypatch):
    changes = {"config.json": {"problem_type": "multi_label_classification"}}
    source = copied(texts.SENTIMENT, tmp_path / "source", changes)
    monkeypatch.setattr(converter, "ARCHITECTURES", {})
    with lb.Classifier(lb.convert(source, tmp_path / "m.gguf")) as classifier:
        [ours] = classifier.predict(texts.TO_CLASSIFY[2])
    logits = np.array(reference("classes")[2]["logits"])
    assert list(ours.values()) == pytest.approx(1 / (1 + np.exp(-logits)), abs=0.01)


def test_a_bert_with_a_unigram_tokenizer(tmp_path, monkeypatch):
    source = copied(texts.MULTILINGUAL, tmp_path / "source", {})
    monkeypatch.setattr(converter, "ARCHITECTURES", {})
    cases = [case for case in reference("encoders") if case["model"] == texts.MULTILINGUAL]
    with lb.Embedder(lb.convert(source, tmp_path / "m.gguf")) as embedder:
        assert embedder.max_tokens == 128
        tokens = [embedder.model.tokenize(text, add_special=True) for text in texts.SCRIPTS]
        assert tokens == [case["tokens"] for case in cases]
        for vector, case in zip(embedder.embed(texts.SCRIPTS), cases, strict=True):
            assert texts.projected(vector) @ case["vector"] > 0.999


def test_the_scripts_conversion_gets_the_checkpoint_s_settings(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    changes = {
        variants.POOLING: {"pooling_mode": "cls"},
        variants.MODEL: variants.PROMPTS,
    }
    source = copied(MINILM, tmp_path / "source", changes)
    monkeypatch.setattr(converter, "ARCHITECTURES", {})
    given = [*texts.SCRIPTS, *texts.LONG]
    expected = SentenceTransformer(str(source), device="cpu").encode(given, prompt_name="query")
    with lb.Embedder(lb.convert(source, tmp_path / "m.gguf")) as embedder:
        rows = embedder.embed(given, prompt_name="query", truncate=True)
    assert (rows * expected).sum(1).min() > 0.9999


def test_a_peft_adapter(tmp_path):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    theirs = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), config
    )
    theirs.save_pretrained(tmp_path / "lora")
    adapter = lb.convert(tmp_path / "lora", tmp_path / "lora.gguf")
    with lb.Model(SMOL, adapters={"a": adapter}) as model, lb.Engine(model, n_ctx=256) as llm:
        expected = scores(theirs, model.tokenize(TEXT))
        assert llm.score(TEXT, adapter="a") == pytest.approx(expected, abs=0.05)
        assert llm.score(TEXT) != pytest.approx(expected, abs=0.2)
