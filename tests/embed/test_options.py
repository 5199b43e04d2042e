"""Cutting, prompting and splitting texts."""

import numpy as np
import pytest

import llamabind as lb
from tests.embed.test_embedder import MINILM

TEXT = "The ferry leaves at six. It takes forty minutes.\n\n船は六時に出ます。" * 12


@pytest.fixture(scope="module")
def short():
    with lb.Embedder(MINILM, max_tokens=24) as embedder:
        yield embedder


def test_max_tokens_cuts_every_text(short):
    rows = short.embed(["dog " * 22, "dog " * 22 + "cat " * 40, "dog " * 12 + "cat " * 40])
    assert rows[0] @ rows[1] > 0.9999 > rows[0] @ rows[2]


def test_a_prompt_goes_before_and_dimensions_are_the_first(short):
    whole = short.embed("query: Who barks?")[0, :32]
    row = short.embed("Who barks?", prompt="query: ", dimensions=32)[0]
    assert row == pytest.approx(whole / np.linalg.norm(whole), abs=1e-3)


def test_chunks_fit_and_cover_the_text(short):
    chunks, overlapping = short.split(TEXT), short.split(TEXT, overlap=6)
    assert "".join(chunks) == TEXT
    assert len("".join(overlapping)) > len(TEXT)
    assert max(map(short.count_tokens, chunks + overlapping)) <= 24
