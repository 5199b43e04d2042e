"""A checkpoint's generation and tokenizer settings are applied, or refused by name."""

import json

import numpy as np
import pytest

import llamabind as lb
from llamabind.files import conversion
from llamabind.files.repository import ModelFolder
from tests import checkpoints
from tests.support import fresh_logprobs

PROMPT = [1, *range(40, 140)]
GREEDY = {"do_sample": False}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMABIND_CACHE", str(tmp_path / "cache"))
    checkpoints.make(tmp_path / "model")
    return tmp_path / "model"


def edit(folder, name, change):
    path = folder / f"{name}.json"
    content = json.loads(path.read_text()) if path.exists() else {}
    change(content) if callable(change) else content.update(change)
    path.write_text(json.dumps(content))


def engine(folder):
    return lb.Engine(f"{folder}:F32", device="cpu", threads=1)


def generated(folder, config=None, **options):
    if config is not None:
        (folder / "generation_config.json").write_text(json.dumps(config))
    with engine(folder) as llm:
        return llm.generate(PROMPT, **options).result()


def changed(folder, version=3):
    return conversion._changed_since(ModelFolder(folder), version)


@pytest.mark.parametrize("file", ["generation_config", "config"])
def test_do_sample_false_is_greedy(folder, file):
    edit(folder, file, GREEDY | {"temperature": 2.0, "max_length": 20})
    assert changed(folder) and not changed(folder, 4)
    tokens = generated(folder, max_tokens=30).tokens
    with lb.Model(f"{folder}:F32", device="cpu") as model:
        assert list(tokens) == [row.argmax() for row in fresh_logprobs(model, PROMPT, tokens)]
    assert generated(folder, max_tokens=30, temperature=1, seed=1).tokens != tokens


def test_the_temperature_comes_before_top_p(folder):
    edit(folder, "generation_config", {"do_sample": True, "temperature": 0.3, "top_p": 0.6})
    with engine(folder) as llm:
        running = [llm.generate(PROMPT, max_tokens=1, seed=seed) for seed in range(200)]
        seen = {token for generation in running for token in generation.result().tokens}
        weights = np.exp(fresh_logprobs(llm.model, PROMPT, [0])[0] / 0.3)
    order = np.argsort(-weights)
    count = np.searchsorted(np.cumsum(weights[order]) / weights.sum(), 0.6) + 1
    assert seen == set(order[:count])


def test_a_repetition_penalty_covers_the_whole_prompt(folder):
    config = GREEDY | {"repetition_penalty": 100.0}
    tokens = generated(folder, config, max_tokens=40, ignore_eos=True).tokens
    assert len(set(tokens) - set(PROMPT)) == 40


def test_where_an_answer_ends(folder):
    free = generated(folder, GREEDY, max_tokens=12)
    assert len(free.tokens) == 12
    assert generated(folder, GREEDY | {"max_new_tokens": 5}).tokens == free.tokens[:5]
    assert generated(folder, max_tokens=12).tokens == free.tokens
    assert generated(folder, GREEDY | {"max_length": len(PROMPT) + 4}).tokens == free.tokens[:4]
    with pytest.raises(lb.InvalidInputError, match="max_length=50"):
        generated(folder, GREEDY | {"max_length": 50})
    stop = next(character for character in free.text if character.isalnum())
    cut = generated(folder, GREEDY | {"stop_strings": stop}, max_tokens=12)
    assert cut.text == free.text.partition(stop)[0]
    assert generated(folder, max_tokens=12, stop=[]).text == free.text
    early = GREEDY | {"eos_token_id": free.tokens[0], "min_new_tokens": 3}
    assert len(generated(folder, early, max_tokens=12).tokens) >= 3
    assert generated(folder, max_tokens=12, min_tokens=0).tokens == ()


def test_every_end_token_ends_the_answer(folder):
    free = generated(folder, GREEDY, max_tokens=12).tokens
    last = free[5]
    unused = sorted(set(range(3, 50)) - set(free))[:4]
    result = generated(folder, GREEDY | {"eos_token_id": [2, *unused, last]}, max_tokens=12)
    assert (result.tokens, result.finish_reason) == (free[: free.index(last)], "stop")
    assert last not in generated(folder, max_tokens=12, ignore_eos=True).tokens


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids"])
def test_suppressed_tokens(folder, key):
    [first] = generated(folder, GREEDY, max_tokens=1).tokens
    with lb.Model(f"{folder}:F32", device="cpu") as model:
        second = np.argsort(-fresh_logprobs(model, PROMPT, [0])[0])[1]
    value = [first] if key == "suppress_tokens" else [[first]]
    assert generated(folder, GREEDY | {key: value}, max_tokens=1).tokens == (second,)


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        ("generation_config", {"num_beams": 4}, "num_beams"),
        ("generation_config", {"bad_words_ids": [[4, 5]]}, "bad_words_ids"),
        ("generation_config", {"forced_bos_token_id": 0}, "forced_bos_token_id"),
        ("config", {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("tokenizer_config", {"add_prefix_space": True}, "add_prefix_space"),
        ("tokenizer", lambda spec: spec["added_tokens"][2].update(rstrip=True), "rstrip"),
        ("tokenizer", lambda spec: spec["model"].update(dropout=0.1), "dropout"),
        ("tokenizer", {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(folder, file, change, name):
    edit(folder, file, change)
    assert changed(folder)
    with pytest.raises(lb.ModelLoadError, match=name):
        lb.Model(folder)


def test_a_sentencepiece_normalizer_is_not_dropped(folder):
    checkpoints.make(folder, "mistral")
    edit(
        folder, "tokenizer", lambda s: s["normalizer"]["normalizers"].append({"type": "Lowercase"})
    )
    with pytest.raises(lb.ModelLoadError, match="Lowercase"):
        lb.Model(folder)


def ends_with_unk(spec):
    processor = spec["post_processor"]
    processor["single"] = [*processor["single"], {"SpecialToken": {"id": "<unk>", "type_id": 0}}]
    processor["special_tokens"]["<unk>"] = {"id": "<unk>", "ids": [0], "tokens": ["<unk>"]}


def has_an_unmerged_word(spec):
    vocab = spec["model"]["vocab"]
    vocab["Hello"] = len(vocab)


@pytest.mark.parametrize("change", [ends_with_unk, has_an_unmerged_word])
def test_tokens_match_the_tokenizers_library(folder, change):
    tokenizers = pytest.importorskip("tokenizers")
    edit(folder, "tokenizer", change)
    assert changed(folder)
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with lb.Model(folder, vocab_only=True) as model:
        assert model.is_eog(2)
        for text in checkpoints.TEXTS:
            assert model.tokenize(text, parse_special=True) == theirs.encode(text).ids


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_a_plain_checkpoint_is_not_converted_again(folder, family):
    checkpoints.make(folder, family)
    edit(folder, "generation_config", {"eos_token_id": 2, "top_k": 5, "temperature": 0.7})
    assert not any(changed(folder, version) for version in (1, 2, 3))
    edit(folder, "generation_config", {"eos_token_id": [2, 3, 4]})
    assert changed(folder, 1) and not changed(folder, 2)
    edit(folder, "generation_config", {"eos_token_id": [2, 3, 4, 5]})
    assert changed(folder)


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_a_metaspace_step_matches_the_tokenizers_library(folder, scheme):
    tokenizers = pytest.importorskip("tokenizers")
    checkpoints.make(folder, "mistral")
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    edit(folder, "tokenizer", {"normalizer": None, "pre_tokenizer": step})
    edit(folder, "tokenizer_config", {"chat_template": "<s> {{ messages[0].content }}<|end|>the"})
    assert changed(folder) == (scheme != "never")
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    with engine(folder) as llm:
        for text in [*checkpoints.TEXTS, " ", "a<|end|> the<|end|>the", "<|end|>the"]:
            assert llm.model.tokenize(text, parse_special=True) == theirs.encode(text).ids
        assert llm.chat_tokens("the") == theirs.encode("<s> the<|end|>the").ids[1:]
        # This prompt is tokenized in stretches, since its message holds a control token's text.
        start = theirs.encode("<s> the").ids[1:]
        assert llm.chat_tokens("the <unk>")[: len(start)] == start
