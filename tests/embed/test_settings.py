"""The keys of sentence-transformers' configuration files, and each token's state."""

import numpy as np
import pytest

import llamabind as lb
from tests.embed.edited import edited

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTED = {"prompts": {"query": "search for: ", "other": "x"}, "default_prompt_name": "query"}


@pytest.fixture(scope="module")
def plain():
    with lb.Embedder(f"{MINILM}:F16") as embedder:
        yield embedder


def test_the_default_prompt_and_size(plain, tmp_path):
    changes = {"config_sentence_transformers.json": PROMPTED | {"truncate_dim": 64}}
    with lb.Embedder(edited(MINILM, tmp_path, changes)) as embedder:
        assert embedder.dim == 64
        for given, text in ((None, "search for: dogs"), ("", "dogs"), ("a ", "a dogs")):
            expected = plain.embed(text, dimensions=64)
            np.testing.assert_allclose(embedder.embed("dogs", prompt=given), expected, atol=1e-3)


def test_a_prompt_that_is_not_pooled(plain, tmp_path):
    changes = {"1_Pooling/config.json": {"include_prompt": False}}
    [states] = plain.embed_tokens("search for: dogs")
    with lb.Embedder(edited(MINILM, tmp_path, changes)) as embedder:
        [vector] = embedder.embed("dogs", prompt="search for: ", normalize=False)
    np.testing.assert_allclose(vector, states[-2:].mean(0), atol=1e-2)


def test_an_encoder_s_token_states_have_the_pooled_mean(plain):
    texts = ["Dogs bark.", "river " * 250, "", "Fish swim in the sea."]
    states = plain.embed_tokens(texts)
    assert [each.shape for each in states] == [(plain.count_tokens(text), 384) for text in texts]
    means = [each.mean(0) for each in states]
    np.testing.assert_allclose(means, plain.embed(texts, normalize=False), atol=1e-2)
    assert plain.embed_tokens([]) == []


def test_a_chat_model_s_token_states_are_those_of_its_prefixes(shallow):
    def cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    words = [
        f" {word}" for word in np.random.default_rng(0).choice(["a", "cat", "ran", "far"], 700)
    ]
    with lb.Embedder(shallow, pooling="last") as embedder:
        long, short, _ = embedder.embed_tokens(["".join(words), "".join(words[:9]), "b"])
        assert (len(long), len(short)) == (700, 9)
        for states, length in ((short, 9), (long, 5), (long, 512), (long, 513), (long, 700)):
            assert cosine(states[length - 1], embedder.embed("".join(words[:length]))[0]) > 0.999
