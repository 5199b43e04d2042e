"""Our kernels against upstream's, op by op and through a model."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, SMOL, run_python


def choosing(kernels):
    return {"LLAMABIND_KERNELS": kernels}


def in_use(kernels):
    code = "from llamabind.backend import system; print(system.kernels())"
    return run_python(code, env=choosing(kernels))


@pytest.fixture(scope="module")
def built():
    if in_use("avx2") != "avx2":
        pytest.skip("this build has no kernels of ours")


def both_results(kind, count, folder):
    for kernels in ("avx2", "upstream"):
        command = [sys.executable, "-m", "tests.kernels.graphs", kind, str(count), folder / kernels]
        subprocess.run(command, env=os.environ | choosing(kernels), cwd=ROOT, check=True)
    with np.load(folder / "avx2.npz") as ours, np.load(folder / "upstream.npz") as theirs:
        return [(ours[name], theirs[name]) for name in theirs]


@pytest.mark.parametrize("count", [120, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["product", "experts", "attention"])
def test_results_are_upstreams(built, kind, count, tmp_path):
    pairs = both_results(kind, count, tmp_path)
    for seed, (ours, theirs) in enumerate(pairs):
        # A token's outputs share a scale. With a single output, take that of the case.
        axis = 1 if theirs.shape[1] > 1 else None
        allowed = 2e-4 * np.abs(theirs).max(axis=axis, keepdims=True) + 1e-12
        assert (np.abs(ours - theirs) <= allowed).all(), f"seed {seed}"
    # Their sums are in another order, so equal bits would mean that upstream did the work.
    assert sum(not np.array_equal(*pair) for pair in pairs) > count * 0.7


def test_unknown_ops_are_left_to_upstream(built, tmp_path):
    for seed, (ours, theirs) in enumerate(both_results("unknown", 40, tmp_path)):
        assert np.array_equal(ours, theirs), f"seed {seed}"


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


@pytest.mark.parametrize(("quantization", "is_copied"), [("Q4_K_M", False), ("Q4_0", True)])
def test_only_weights_that_upstream_multiplies_are_repacked(built, quantization, is_copied):
    code = """
    import logging
    logging.basicConfig(stream=sys.stdout, level=logging.DEBUG)
    lb.Model(sys.argv[1], device="cpu")
    """
    log = run_python(code, f"{SMOL}:{quantization}", env=choosing("avx2"))
    assert ("CPU_REPACK model buffer" in log) == is_copied
