"""Comparing lists of tokens. Nothing here depends on a model."""

from collections.abc import Iterable
from itertools import pairwise


def common_length(a: list[int], b: list[int]) -> int:
    """The length of the longest common prefix."""
    limit, n, stride = min(len(a), len(b)), 0, 16
    while n + stride <= limit and a[n : n + stride] == b[n : n + stride]:
        n, stride = n + stride, stride * 2
    while stride := stride // 2:  # slices compare in C
        if n + stride <= limit and a[n : n + stride] == b[n : n + stride]:
            n += stride
    return n


def distinct_cells(sequences: Iterable[list[int]]) -> int:
    """The KV cache cells that the sequences need, if they share their common prefixes."""
    ordered = sorted(sequences)
    return sum(map(len, ordered)) - sum(common_length(a, b) for a, b in pairwise(ordered))


def position(tokens: list[int], index: int) -> int:
    """The position of the token at `index`. Odd negative tokens are M-RoPE image cells, which take none."""
    before = tokens[:index]
    return index if min(before, default=0) >= 0 else sum(t >= 0 or t % 2 == 0 for t in before)
