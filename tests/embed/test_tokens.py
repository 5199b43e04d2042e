"""Random texts get the tokens that the tokenizers library gives them."""

import random

import pytest
from tokenizers import Tokenizer

import llamabind as lb
from tests.embed import variants
from tests.embed.test_embedder import MINILM
from tests.embed.test_variants import converted, generic

PARTS = [*"  \t\n-.aA1ëΣ渡\u0301", "ferry", "Tea", "tea", "six", "covid-19", "COVID", "[E1]"]


def assert_same_tokens(model, theirs, parts, count):
    theirs.no_padding()
    theirs.no_truncation()
    rng = random.Random(0)
    for _ in range(count):
        text = "".join(rng.choices(parts, k=rng.randrange(12)))
        assert model.tokenize(text, add_special=True) == theirs.encode(text).ids, repr(text)


def test_word_pieces_of_any_ascii():
    parts = [*map(chr, range(128)), *PARTS, "3f" * 25, "a" * 50, "\x85", "\xa0", "\u200b"]
    with lb.Model(f"{MINILM}:F16", vocab_only=True) as model:
        assert len(model.tokenize("3f" * 64, add_special=True)) == 3
        assert_same_tokens(model, Tokenizer.from_pretrained(MINILM), parts, 3000)


def test_unigrams_that_keep_the_last_space(tmp_path):
    one_space = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    changes = generic(normalizer=one_space, pre_tokenizer=spaces)
    with lb.Model(converted(tmp_path, "xlm-roberta", changes), vocab_only=True) as model:
        theirs = Tokenizer.from_file(str(tmp_path / "source" / "tokenizer.json"))
        assert_same_tokens(model, theirs, [part for part in PARTS if part not in "\t\n"], 500)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("seed", range(4))
def test_added_tokens_with_any_options(family, seed, tmp_path):
    rng = random.Random(seed)
    flags = ["normalized", "lstrip", "rstrip", *(["single_word"] if family == "bert" else [])]
    tokens = [
        variants.token(300 + i, content, **{flag: rng.random() < 0.5 for flag in flags})
        for i, content in enumerate(["covid-19", "Tea six", "19渡", "[E1]"])
    ]
    with lb.Model(converted(tmp_path, family, variants.added(*tokens)), vocab_only=True) as model:
        theirs = Tokenizer.from_file(str(tmp_path / "source" / "tokenizer.json"))
        assert_same_tokens(model, theirs, [*PARTS, "Tea six"], 500)
