"""Sampling defaults and the model's own settings, against NumPy on a fresh context's logits."""

import contextlib
import dataclasses
import pickle
from collections import Counter

import numpy as np
import pytest

import llamabind as lb
from llamabind import samplers as s
from tests import checkpoints
from tests.support import TOLERANCE, rewrite_gguf, tiny_path

PROMPT = [1, *range(20, 60), *range(20, 60)]


@pytest.fixture
def with_keys(tmp_path):
    """Makes an engine on the tiny Llama, with these `general.sampling` keys."""
    with contextlib.ExitStack() as stack:

        def make(**keys):
            metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
            path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
            rewrite_gguf(tiny_path("llama"), path, metadata)
            return stack.enter_context(lb.Engine(path, device="cpu", threads=1))

        yield make


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A random Llama with a tokenizer, trained for 512 tokens."""
    folder = tmp_path_factory.mktemp("checkpoint")
    checkpoints.make(folder / "model")
    path = lb.convert(folder / "model", folder / "m.gguf", quantize="F32")
    with lb.Model(path, device="cpu") as model:
        yield model


def fresh_logits(model, prompt, tokens):
    with model.context(n_ctx=256, threads=1) as ctx:
        batch = lb.Batch()
        batch.add(prompt)
        batch.add(list(tokens), logits="all")
        ctx.decode(batch)
        return np.array([ctx.logits(i) for i in range(len(tokens))], np.float64)


def written(llm, **options):
    options = {"max_tokens": 40, "seed": 5, "cache": False, "ignore_eos": True} | options
    return llm.generate(PROMPT, **options).result().tokens


@pytest.mark.parametrize("cutoff", [{"top_p": 1}, {"top_k": 0}, {"min_p": 0}])
def test_a_cutoff_that_is_off_leaves_the_whole_distribution(with_keys, cutoff):
    llm = with_keys()
    running = [
        llm.generate([1], max_tokens=1, temperature=1, seed=seed, **cutoff) for seed in range(300)
    ]
    tokens = [token for generation in running for token in generation.result().tokens]
    [logits] = fresh_logits(llm.model, [1], [0])
    tail = np.argsort(-logits)[40:]
    expected = np.exp(logits[tail]).sum() / np.exp(logits).sum()
    assert expected > 0.1
    assert np.isin(tokens, tail).mean() == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("frequency", "presence", "repeat"), [(0.3, 0, 1), (0, 0.8, 1), (0.2, 0.4, 1.5)]
)
def test_penalties_count_the_whole_answer_and_not_the_prompt(
    with_keys, frequency, presence, repeat
):
    llm = with_keys()
    amounts = {"frequency_penalty": frequency, "presence_penalty": presence}
    tokens = written(llm, temperature=0, max_tokens=150, repeat_penalty=repeat, **amounts)
    for i, logits in enumerate(fresh_logits(llm.model, PROMPT, tokens)):
        for token in set([*PROMPT, *tokens[:i]][-64:]):
            logits[token] *= repeat if logits[token] <= 0 else 1 / repeat
        for token, count in Counter(tokens[:i]).items():
            logits[token] -= count * frequency + presence
        logits[[t for t in range(len(logits)) if llm.model.is_eog(t)]] = -np.inf
        assert logits[tokens[i]] > logits.max() - 2 * TOLERANCE, i


FALLBACK = [s.TopK(40), s.TopP(0.95), s.MinP(0.05)]
WARM = [s.Temperature(0.8), s.Dist()]


# Each chain is the one that llama.cpp's common_sampler_init builds for these values.
@pytest.mark.parametrize(
    ("keys", "options", "steps"),
    [
        ({"top_p": 0.99}, {}, [s.TopP(0.99), *WARM]),
        ({"top_k": 90}, {"top_p": 1}, [s.TopK(90), *WARM]),
        ({"top_k": "-1", "temp": "1.5"}, {}, [s.Temperature(1.5), s.Dist()]),
        ({"temp": -1.0}, {}, [s.Greedy()]),
        (
            {"penalty_repeat": 3.0, "penalty_last_n": 4},
            {},
            [s.Penalties(3, last_n=4), *FALLBACK, *WARM],
        ),
        (
            {"penalty_last_n": "-1"},
            {"repeat_penalty": 3},
            [s.Penalties(3, last_n=256), *FALLBACK, *WARM],
        ),
        (
            {"xtc_probability": 0.9, "xtc_threshold": 0.02},
            {},
            [*FALLBACK, s.XTC(0.9, 0.02), *WARM],
        ),
        (
            {"mirostat": 2, "mirostat_tau": 6.0, "mirostat_eta": 0.5},
            {},
            [s.Temperature(0.8), s.MirostatV2(6, 0.5)],
        ),
        ({"mirostat": 1}, {}, [s.Temperature(0.8), s.Mirostat()]),
        ({"mirostat": 2}, {"top_k": 3}, [s.TopK(3), *WARM]),
        (
            {"sequence": "Temp;top-p", "temp": 0.2, "top_p": 0.5, "top_k": 1},
            {},
            [s.Temperature(0.2), s.TopP(0.5), s.Dist()],
        ),
        ({"sequence": "top_k", "temp": 0.0}, {}, [s.Greedy()]),
        ({"sequence": "temperature"}, {"top_k": 3}, [s.TopK(3), *WARM]),
    ],
)
def test_a_ggufs_sampling_keys(with_keys, keys, options, steps):
    llm = with_keys(**keys)
    assert written(llm, **options) == written(llm, sampler=steps) != written(with_keys())


@pytest.mark.parametrize(
    ("key", "value"), [("temp", "warm"), ("mirostat", 3), ("sequence", "top_k;beam")]
)
def test_an_unusable_key_is_refused_by_name(with_keys, key, value):
    llm = with_keys(**{key: value})
    with pytest.raises(lb.InvalidInputError, match=f"general.sampling.{key}"):
        written(llm)
    assert written(llm, **{"temperature": 1} if key == "temp" else {"sampler": [s.Dist()]})


def test_choices_are_random_only_with_a_temperature(model):
    def labels(llm, **options):
        running = [
            llm.generate("Hello", choices=list("abcdef"), seed=n, **options) for n in range(30)
        ]
        return {generation.result().text for generation in running}

    [logits] = fresh_logits(model, model.tokenize("Hello"), [0])
    best = max("abcdef", key=lambda label: logits[model.tokenize(label)[-1]])
    with lb.Engine(model) as llm, lb.Engine(model, defaults={"temperature": 1}) as warm:
        assert labels(llm) == labels(llm, top_p=1) == {best}
        assert len(labels(llm, temperature=1)) > 1 < len(labels(warm))


def test_a_leading_control_token_needs_a_choice(model):
    with lb.Engine(model) as llm:

        def length(prompt, **options):
            return llm.generate(prompt, max_tokens=0, **options).result().usage.prompt_tokens

        for call in (length, llm.score, lambda text: llm.score("a", prefix=text)):
            with pytest.raises(lb.InvalidInputError, match=r"<\|end\|>.*parse_special"):
                call("<|end|>a")
        assert length("<|end|>a", parse_special=True) == 3
        assert length("<|end|>a", parse_special=False) == length("a<|end|>") == 9
        assert len(llm.score("<|end|>a", parse_special=True)) == 2


@pytest.mark.parametrize("schema", [str | None, {"type": ["string", "null"]}, {}])
def test_a_cut_answer_is_not_taken_for_null(model, schema):
    with lb.Engine(model) as llm:
        result, again = (
            llm.generate("a", schema=schema, max_tokens=0, seed=1, cache=False).result()
            for _ in range(2)
        )
        assert llm.generate("a", schema=str, max_tokens=0).result().parsed is None
        assert llm.generate("a", schema={"type": "null"}).result().parsed is None
    assert result == again and hash(result) == hash(again) and "length" in repr(result)
    assert "parsed" not in dataclasses.asdict(result)
    for each in (result, pickle.loads(pickle.dumps(result)), dataclasses.replace(result, seed=2)):
        assert isinstance(each, lb.Result)
        with pytest.raises(lb.AnswerError, match="max_tokens"):
            _ = each.parsed


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("config", "scaling", "limit"),
    [
        ({}, None, 512),
        ({}, lb.RopeScaling("linear", 2), 1024),
        ({}, lb.RopeScaling("yarn", 4, 200), 800),
        ({"rope_scaling": YARN}, None, 1536),
        ({"rope_scaling": YARN, "max_position_embeddings": 1536}, None, 1536),
        ({"rope_scaling": YARN}, lb.RopeScaling("none"), 512),
        ({"sliding_window": 300}, None, 300),
    ],
)
def test_a_request_is_limited_to_the_trained_length(tmp_path, config, scaling, limit):
    checkpoints.make(tmp_path / "model", "mistral", **config)
    path = lb.convert(tmp_path / "model", tmp_path / "m.gguf")
    with lb.Engine(path, n_ctx=2048, rope_scaling=scaling, device="cpu") as llm:
        result = llm.generate([5] * (limit - 3), ignore_eos=True).result()
        assert (result.usage.total_tokens, result.finish_reason) == (limit, "length")
        with pytest.raises(lb.ContextOverflowError, match="rope_scaling"):
            llm.generate([5] * limit).result()


def test_a_salt_separates_prefixes_and_is_not_saved(model, tmp_path):
    def cached(llm, **options):
        return llm.generate(PROMPT, max_tokens=1, **options).result().usage.cached_tokens

    scopes = [{}, {"cache": "a"}, {"cache_salt": "a"}, {"cache_salt": "top secret"}]
    scopes += [{"cache": "a", "cache_salt": "bc"}, {"cache": "ab", "cache_salt": "c"}]
    with lb.Engine(model, n_ctx=1024) as llm:
        assert [cached(llm, **scope) for scope in scopes] == [0] * 6
        llm.save_cache(tmp_path / "cache")
        with pytest.raises(lb.InvalidInputError, match="cache_salt"):
            cached(llm, cache_salt="")
    assert b"top secret" not in (tmp_path / "cache").read_bytes()
    with lb.Engine(model, n_ctx=1024) as llm:
        llm.load_cache(tmp_path / "cache")
        assert [cached(llm, **scope) for scope in scopes] == [len(PROMPT) - 1] * 6
        assert cached(llm, cache_salt="other") == 0
