"""Encoders that we convert, against transformers."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import llamabind as lb
from tests.embed import texts
from tests.support import reference

LARGE = [pytest.param(name, marks=pytest.mark.slow) for name in texts.ENCODERS[2:]]


@pytest.mark.parametrize("name", texts.ENCODERS[:1] + LARGE)
def test_tokens_and_vectors_in_many_scripts(name):
    cases = [case for case in reference("encoders") if case["model"] == name]
    with lb.Embedder(f"{name}:F16") as embedder:
        tokens = [embedder.model.tokenize(text, add_special=True) for text in texts.SCRIPTS]
        assert tokens == [case["tokens"] for case in cases]
        for vector, case in zip(embedder.embed(texts.SCRIPTS), cases, strict=True):
            theirs = case["vector"] / np.linalg.norm(case["vector"])
            assert texts.projected(vector) @ theirs > 0.9999


def test_a_vocabulary_in_a_list_of_words():
    cases = [case for case in reference("encoders") if case["model"] == texts.SENTIMENT]
    with lb.Model(texts.SENTIMENT) as model:
        tokens = [model.tokenize(text, add_special=True) for text in texts.SCRIPTS]
    assert tokens == [case["tokens"] for case in cases]


def test_every_space_parts_words_as_in_tokenizers():
    theirs = Tokenizer.from_pretrained(texts.MULTILINGUAL)
    text = " ".join(f"a{chr(code)}b" for code in range(0x3001) if chr(code).isspace())
    with lb.Model(f"{texts.MULTILINGUAL}:F16", vocab_only=True) as model:
        assert model.tokenize(text) == theirs.encode(text).ids
