"""Steps that llama.cpp splits into several micro-batches: those over `n_ubatch`, and a hybrid's uneven ones."""

import random

import numpy as np
import pytest

import llamabind as lb
from tests.support import MEMORY_KINDS, TOLERANCE, fresh_logprobs, log_softmax, tiny_path


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_split_step_gives_the_logits_of_a_lone_sequence(kind, seed):
    """Once a sliding window's cells have been reused, they no longer lie in the order of their age."""
    chance = random.Random(seed)
    histories, rows = [[], [], []], [[], [], []]
    with (
        lb.Model(tiny_path(kind)) as model,
        model.context(n_ctx=4096, n_seq=3, n_batch=128, n_ubatch=16, threads=1) as ctx,
    ):
        while max(map(len, histories)) < 1000:
            batch, places = lb.Batch(), {}
            for seq in set(chance.choices(range(3), [12, 3, 1], k=2)):
                tokens = chance.choices(range(128), k=chance.choice([1, 1, 3, 7, 20, 40]))
                places[seq] = batch.add(tokens, seq=seq, logits="all")
                histories[seq] += tokens
            ctx.decode(batch)
            for seq, indices in places.items():
                rows[seq] += [log_softmax(ctx.logits(index)) for index in indices]
        for history, found in zip(histories, rows, strict=True):
            expected = fresh_logprobs(model, history[:1], history[1:])
            assert np.abs(np.array(found[:-1]) - expected).max() < TOLERANCE
