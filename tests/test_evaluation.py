"""Compares scores and vectors with those of evaluation tools. Run `make test-transformers`."""

import json
import subprocess
import sys
from contextlib import suppress

import httpx
import numpy as np
import pytest

import llamabind as lb
from tests.embed.test_embedder import MINILM
from tests.support import SMOL, free_port, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
# Model-labelled. The first choice is the right one.
QUESTIONS = {
    "Which planet is closest to the sun?": ["Mercury", "Neptune", "The moon", "Saturn"],
    "What do bees collect from flowers?": ["Nectar and pollen", "Salt", "Small stones", "Ice"],
    "What is 7 times 8?": ["56", "54", "1,056", "0.56"],
    "Which city is the capital of Japan?": ["Tokyo (東京)", "Zürich", "São Paulo", "Cairo"],
    "Why does a wet shirt dry in the sun?": [
        "The water in it evaporates as it is warmed",
        "The cloth drinks the water",
        "Light pushes the water to the ground",
        "It does not dry at all",
    ],
    "Which Python call gives a list's length?": ["len(items)", "items.size", "count items", "#x"],
    "What freezes at zero degrees Celsius?": ["Water", "Iron", "Olive oil", "Air"],
    "Which animal lays eggs?": ["A hen", "A cow", "A horse", "A whale"],
}


@pytest.fixture
def url():
    port = free_port()
    command = [sys.executable, "-m", "llamabind", "serve", f"m={SMOL}", "--port", str(port)]

    def ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/readyz").is_success

    with subprocess.Popen(command) as server:
        try:
            until(ready, patience=300)
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            server.terminate()


def harness(folder, model, /, **model_args):
    """For each choice of each question: its text, its log-likelihood, and whether it is the greedy one."""
    import lm_eval

    rows = [{"question": key, "choices": choices, "right": 0} for key, choices in QUESTIONS.items()]
    (folder / "rows.json").write_text(json.dumps(rows))
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "rows.json"), "cache_dir": str(folder)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}],
    }
    found = lm_eval.simple_evaluate(model, model_args, [task], num_fewshot=2, bootstrap_iters=0)
    return [
        (choice, *answer)
        for sample in found["samples"]["ours"]
        for (_, choice), answer in zip(sample["arguments"], sample["filtered_resps"], strict=True)
    ]


def test_the_harness_gets_the_log_likelihoods_of_transformers(tmp_path, url):
    from transformers import AutoTokenizer

    theirs = harness(tmp_path, "hf", pretrained=SMOL, dtype="float32", device="cpu")
    choices, expected, greedy = zip(*theirs, strict=True)
    lengths = [len(ids) for ids in AutoTokenizer.from_pretrained(SMOL)(choices).input_ids]
    assert len(choices) == 4 * len(QUESTIONS)
    for batch_size in (1, 8):
        options = {"model": "m", "tokenizer": SMOL, "base_url": url, "batch_size": batch_size}
        ours = harness(tmp_path, "local-completions", **options)
        errors = np.abs(np.subtract([row[1] for row in ours], expected)) / lengths
        print(f"Error for each token: {errors.mean():.4f} on average, {errors.max():.4f} at most")
        assert errors.max() < 0.01
        assert tuple(row[2] for row in ours) == greedy


def test_max_tokens_reproduces_an_index_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(MINILM, device="cpu")
    long = " ".join(f"{key} {', '.join(choices)}." for key, choices in QUESTIONS.items())
    texts = [*QUESTIONS, long, long * 2 + " The ferry leaves at six." * 30]
    expected = theirs.encode(texts)
    with lb.Embedder(MINILM, max_tokens=theirs.max_seq_length) as ours:
        assert (ours.embed(texts) * expected).sum(1).min() > 0.9999
    with lb.Embedder(MINILM) as default:
        assert default.embed(texts[-1], truncate=True)[0] @ expected[-1] > 0.9999
