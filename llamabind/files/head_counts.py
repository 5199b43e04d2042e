"""Refuse a count of attention heads that llama.cpp would divide by zero with."""

import re
from collections.abc import Sequence

from llamabind.errors import ModelLoadError
from llamabind.files.header import Header

_QUERIES = re.compile(r"blk\.[0-9]+\.attn_(q|qkv)\.weight")


def refuse_headless(headers: Sequence[Header]) -> None:
    """Zero is honest for a model without attention, and for single layers in a list of counts."""
    if not any(_QUERIES.fullmatch(t.name) for header in headers for t in header.tensors):
        return
    for key in ("attention.head_count", "attention.head_count_kv"):
        if headers[0].key(key) == 0:
            raise ModelLoadError(
                f"{headers[0].path} is damaged: it has attention weights, but its {key} is 0. "
                "Download or convert it again."
            )
