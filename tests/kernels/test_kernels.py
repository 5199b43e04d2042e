"""Our kernels against float64 references, op by op, and their place in a model."""

import os
import subprocess
import sys

import numpy as np
import pytest

from llamabind.backend import system
from tests.support import ROOT, SMOL, run_python

CHOICES = system.available_kernels()
OURS = [name for name in CHOICES if name not in ("amx", "upstream")]
KINDS = [
    "matmul",
    "lone_tokens",
    "experts",
    "attention",
    "delta_net",
    "convolution",
    "tanh",
    "gelu",
    "encoder_rows",
]
needs_ours = pytest.mark.skipif(not OURS, reason="this build has no kernels of ours")


def choosing(kernels):
    return {"LLAMABIND_KERNELS": kernels}


def in_use(kernels):
    code = "from llamabind.backend import system; print(system.kernels())"
    return run_python(code, env=choosing(kernels))


def run_ops(kernels, kind, count, folder):
    command = [sys.executable, "-m", "tests.kernels.graphs", kind, str(count), folder / kernels]
    subprocess.run(command, env=os.environ | choosing(kernels), cwd=ROOT, check=True)
    with np.load(folder / f"{kernels}.npz") as saved:
        return dict(saved)


def count_same(ours, theirs):
    return sum(np.array_equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kernels", OURS)
def test_results_are_right(kernels, kind, count, tmp_path):
    ours = run_ops(kernels, kind, count, tmp_path)
    for seed in range(count):
        error = np.abs(ours[f"result {seed}"] - ours[f"expected {seed}"])
        assert (error <= ours[f"allowed {seed}"]).all(), f"seed {seed}"
    # Upstream's sums are in another order, so equal bits would mean that it did the work.
    assert count_same(ours, run_ops("upstream", kind, 40, tmp_path)) < 12


@pytest.mark.parametrize("kernels", OURS)
def test_activations_are_rounded_as_well_as_upstream_does(kernels, tmp_path):
    ours, theirs = (run_ops(k, "ordinary_matmul", 60, tmp_path) for k in (kernels, "upstream"))
    for seed in range(60):
        expected, name = ours[f"expected {seed}"], f"result {seed}"
        our_error, their_error = (np.linalg.norm(side[name] - expected) for side in (ours, theirs))
        assert not our_error > ours[f"allowed {seed}"] * their_error, f"seed {seed}"
        assert np.isfinite(our_error)


@needs_ours
def test_unknown_ops_are_left_to_upstream(tmp_path):
    ours, theirs = (run_ops(name, "unknown", 40, tmp_path) for name in (OURS[0], "upstream"))
    assert count_same(ours, theirs) == 40


@needs_ours
def test_ours_are_the_default_and_each_can_be_chosen():
    assert [in_use(name) for name in ["", *CHOICES]] == [CHOICES[0], *CHOICES]


def test_they_can_be_turned_off():
    assert in_use("upstream") == "upstream"


def test_a_misspelt_choice_is_refused():
    code = """
    try:
        lb.devices()
    except lb.BackendError as error:
        print(error)
    """
    assert "LLAMABIND_KERNELS is 'upsteam'" in run_python(code, env=choosing("upsteam"))


@needs_ours
@pytest.mark.parametrize("quantization", ["Q4_K_M", "Q4_0"])
@pytest.mark.parametrize("kernels", CHOICES)
def test_only_weights_that_upstream_multiplies_are_repacked(kernels, quantization):
    code = """
    import logging
    sys.stdout.reconfigure(encoding="ascii", errors="replace")
    logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
    lb.Model(sys.argv[1], device="cpu")
    """
    log = run_python(code, f"{SMOL}:{quantization}", env=choosing(kernels))
    is_copied = "CPU_REPACK model buffer" in log or "AMX model buffer" in log
    assert is_copied == (kernels not in OURS)
