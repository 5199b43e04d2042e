"""`speculate="mtp"`, on tiny models that are given MTP layers whose right guesses are known."""

import random

import gguf
import numpy as np
import pytest

import llamabind as lb
from llamabind.engine.speculation.planner import DraftPlanner
from llamabind.tokens import common_length
from tests.engine.cache.test_prefix_cache import P, assert_history_shows, cached, checked, start
from tests.support import prepared, rewrite_gguf, tiny_path, worker_of

KINDS = {
    "plain": tiny_path("glm4moe", "moe"),
    "window": tiny_path("cohere2moe", "moe"),
    "hybrid": tiny_path("qwen35"),
    "hybrid that needs checkpoints": tiny_path("qwen3next", "moe"),
}
FREE = {"temperature": 1.15, "top_k": 0, "top_p": 1, "min_p": 0}


def counting_model(source, target):
    """A model that mostly follows token t with t + 1.

    Its head reads the hidden state and not the token, so it is right only when given the right row.
    """
    reader = gguf.GGUFReader(source)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    family, old = fields["general.architecture"], {t.name: t.data for t in reader.tensors}
    n = fields[f"{family}.block_count"]
    n_vocab, width = old["token_embd.weight"].shape
    metadata = {k: [*v, v[-1]] for k, v in fields.items() if isinstance(v, list) and len(v) == n}
    metadata |= {f"{family}.block_count": n + 1, f"{family}.nextn_predict_layers": 1}

    last, head = f"blk.{n - 1}.", f"blk.{n}."
    tensors = {
        name.replace(last, head): data * ("attn_output" not in name and "ffn_down" not in name)
        for name, data in old.items()
        if name.startswith(last)
    }
    # The token and its history are to weigh about the same, and the feed-forward layers little.
    tensors |= {name: 0.1 * data for name, data in old.items() if "ffn_down" in name}
    same, ones = np.eye(n_vocab, width, dtype=np.float32), np.ones(width, np.float32)
    following = np.roll(same, 1, axis=0)
    tensors |= {
        "token_embd.weight": 40 * same,
        "output_norm.weight": ones,
        "output.weight": 0.6 * following + 0.9 * old["output.weight"] * (1 - same.sum(0)),
        f"{head}nextn.enorm.weight": ones,
        f"{head}nextn.hnorm.weight": ones,
        f"{head}nextn.eh_proj.weight": np.hstack([0 * same.T @ same, same.T @ following]),
        "cls.output.weight": None,
        "cls.output.bias": None,
    }
    return rewrite_gguf(source, target, metadata, tensors)


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    path = counting_model(KINDS[request.param], tmp_path_factory.mktemp("mtp") / "m.gguf")
    with lb.Model(path, mtp=True) as model:
        yield model


@pytest.fixture
def llm(model, monkeypatch):
    monkeypatch.setattr(DraftPlanner, "length", lambda self, kind, limit, *_: (limit, 1.0))
    with lb.Engine(model, n_ctx=256, speculate="mtp") as llm:
        yield llm


def test_these_models_depend_on_their_history(model, llm):
    assert_history_shows(model, start(llm, P, seed=1, **FREE).result())


def test_right_guesses_are_all_taken(model, llm):
    prompts = [[*P[:20], first] for first in (0, 40, 80)]
    for prompt, generation in [(p, start(llm, p, max_tokens=41)) for p in prompts]:
        result = checked(model, prompt, generation)
        assert list(result.tokens) == list(range(prompt[-1] + 1, prompt[-1] + 42))
    assert (
        worker_of(llm).speculator.accepted >= 3 * 28
    )  # of 30; a step that reads a prompt has none


def test_wrong_guesses_are_taken_back(model, llm):
    prompts = [P[i : i + 30] for i in range(6)]  # with their answers, more than the KV cache holds
    running = [start(llm, prompt, seed=prompt[0], **FREE) for prompt in prompts]
    results = [checked(model, *pair) for pair in zip(prompts, running, strict=True)]
    breaks = sum(np.count_nonzero(np.diff(result.tokens) != 1) for result in results)
    assert breaks > 20
    assert worker_of(llm).speculator.accepted > 20
    assert worker_of(llm).speculator._undoable  # no rollback had to start a sequence again


@pytest.mark.parametrize("seed", [0, 32])  # the second moves a state that has a wrong guess
def test_guesses_of_uneven_lengths_are_taken_back(model, llm, monkeypatch, seed):
    """Such a step takes a hybrid several passes, and a later one may move an earlier one's state."""
    chance = random.Random(seed)
    monkeypatch.setattr(
        DraftPlanner, "length", lambda self, kind, limit, *_: (chance.choice([0, limit]), 1.0)
    )
    prompts = [P[i : i + 30] for i in range(8)]

    def arrive():
        return prepared(
            [start(llm, p, seed=p[0], max_tokens=chance.randint(30, 70), **FREE) for p in prompts]
        )

    running = worker_of(llm).call(arrive)
    for pair in zip(prompts, running, strict=True):
        checked(model, *pair)
    assert worker_of(llm).speculator.accepted > 20


def test_after_a_wrong_guess_the_mtp_layers_read_the_last_right_row(model, llm):
    result = checked(model, P[:9], start(llm, P[:9], seed=1, max_tokens=120, **FREE))
    tokens, last, expected = [P[8], *result.tokens], 1, 0
    while last < len(tokens) - 2:
        guess = [(tokens[last - 1] + 2 + i) % 128 for i in range(min(3, len(tokens) - last - 2))]
        right = common_length(guess, tokens[last + 1 :])
        expected, last = expected + right, last + right + 1
        # From a checkpoint, the next step only catches up.
        last += right < len(guess) and worker_of(llm).runner.undoable == 1
    assert worker_of(llm).speculator.accepted == expected > 30


def test_a_cached_or_saved_prefix_still_drafts(model, llm, tmp_path):
    first = checked(model, P[:60], start(llm, P[:60], logit_bias={P[59] + 39: -50}))
    longer = [*P[:60], *first.tokens, 7]
    assert cached(llm, model, longer) >= 99
    assert cached(llm, model, [*P[:59], 3]) == 59
    llm.save_cache(tmp_path / "cache")
    with lb.Engine(model.path, n_ctx=256, speculate="mtp") as later:
        later.load_cache(tmp_path / "cache")
        assert cached(later, model, [*P[:59], 4]) == 59
        assert worker_of(later).speculator.accepted >= 27


def test_missing_mtp_layers_say_what_to_do(tiny):
    with pytest.raises(lb.InvalidInputError, match="no MTP layers"):
        lb.Engine(tiny.path, speculate="mtp")
    with pytest.raises(lb.InvalidInputError, match="mtp=True"):
        lb.Engine(tiny, speculate="mtp")
