"""How many work items the kernels make for many cores, since a small machine cannot time that."""

import ctypes
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

HEADER = ROOT / "native/kernels/split.h"
pytestmark = pytest.mark.skipif(
    sys.platform == "win32" or not shutil.which("c++") or not HEADER.exists(),
    reason="needs the source and a compiler",
)
SOURCE = """
using namespace lb::kernels;
extern "C" int matmul(int rows, int columns, int matrices, int threads) {
    return matrices * matmul_split<SHAPE>(rows, columns, matrices, threads).items;
}
extern "C" int attention(int runs, int kv_heads, int cells, int threads) {
    const attention_split split(runs, kv_heads, 8, divide_up(cells, 512), threads);
    return runs * split.blocks * split.shares;
}
"""
THREADS = [2, 6, 8, 12, 16, 24, 32, 64]


@pytest.fixture(scope="module", params=["16,12", "32,12", "32,32"])
def items(request, tmp_path_factory):
    library = tmp_path_factory.mktemp("split") / "split.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-include", HEADER, "-o", library]
    command.append(f"-DSHAPE={request.param}")
    subprocess.run([*command, "-xc++", "-"], input=SOURCE, text=True, check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize(
    ("rows", "columns", "matrices"),
    [(384, 512, 1), (1024, 256, 1), (4096, 1, 1), (4096, 4, 1), (704, 1, 8), (768, 16, 128)],
)
def test_each_thread_has_several_items_of_a_matmul(items, rows, columns, matrices):
    for threads in THREADS:
        assert 2 * threads <= items.matmul(rows, columns, matrices, threads), threads


@pytest.mark.parametrize(("runs", "kv_heads"), [(1, 8), (1, 2), (4, 8), (22, 8)])
def test_each_thread_has_several_items_of_attention(items, runs, kv_heads):
    """Partitions of 512 cells fix the order of the sums, so a head cannot be split more finely."""
    finest = runs * kv_heads * 16384 // 512
    for threads in THREADS:
        assert min(2 * threads, finest) <= items.attention(runs, kv_heads, 16384, threads), threads


def test_little_work_is_not_split_up(items):
    assert items.attention(1, 8, 256, 64) == 8
    assert items.attention(1, 8, 16384, 1) == 1
    assert items.matmul(16, 40, 1, 64) == 1
