"""The same request gives the same bits, whatever else the engine does, on each set of our kernels."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import llamabind as lb
from llamabind.backend import determinism, system
from tests.kernels.test_kernels import OURS, choosing, needs_ours
from tests.support import ROOT

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SOME_TYPES = ["F16", "BF16", "Q4_0", "Q4_K", "MXFP4"]


def differences(kernels, folder, weight_types):
    command = [sys.executable, "-m", "tests.kernels.same_answers", folder, *weight_types]
    output = subprocess.check_output(
        command, env=os.environ | choosing(kernels), cwd=ROOT, text=True
    )
    return output.splitlines()


@pytest.mark.parametrize(
    "weight_types",
    [SOME_TYPES, pytest.param(determinism.WEIGHT_TYPES, marks=pytest.mark.slow)],
    ids=["some types", "all types"],
)
@pytest.mark.parametrize("kernels", OURS)
def test_each_answer_is_a_fresh_context_s(kernels, weight_types, tmp_path):
    assert differences(kernels, tmp_path, weight_types) == []


@needs_ours
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_an_encoder_s_vector_does_not_depend_on_the_other_texts(kind):
    if system.kernels() not in OURS:
        pytest.skip("other kernels were chosen")
    texts = [
        "",
        "Hi",
        "A lamp burns.",
        "The keeper trimmed the lamp. " * 13,
        "Rain, then fog. " * 3,
    ]
    with lb.Embedder(f"{MINILM}:{kind}", device="cpu", threads=1) as embedder:
        alone = np.concatenate([embedder.embed([text]) for text in texts])
        np.testing.assert_array_equal(embedder.embed(texts), alone)


def test_the_listed_weight_types_are_those_of_the_kernels():
    source = (ROOT / "native" / "kernels" / "formats.h").read_text("utf-8")
    listed = re.search(r"using formats = format_list<(.*?)>", source, re.S)[1]
    assert set(re.findall(r"\w+", listed.upper())) == set(determinism.WEIGHT_TYPES)
