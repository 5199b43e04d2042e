"""Refuse the sizes of 0 that llama.cpp would abort on."""

import re
from collections.abc import Sequence

from llamabind.errors import ModelLoadError
from llamabind.files.header import Header

_QUERIES = re.compile(r"blk\.[0-9]+\.attn_(q|qkv)\.weight")
_NEED_A_WINDOW = ("afmoe", "llama4")  # for other architectures, 0 means no sliding window


def refuse_zero_sizes(headers: Sequence[Header]) -> None:
    """Zero is valid for a model without attention, and for single layers in a list of counts."""
    first = headers[0]
    architecture = first.metadata.get("general.architecture")
    if architecture in _NEED_A_WINDOW and first.key("attention.sliding_window") == 0:
        raise ModelLoadError(
            f"{first.path} cannot be run: its attention.sliding_window is 0, and llama.cpp runs "
            f"{architecture} only with a window. Use another file of the model."
        )
    if not any(_QUERIES.fullmatch(t.name) for header in headers for t in header.tensors):
        return
    for key in ("attention.head_count", "attention.head_count_kv"):
        if headers[0].key(key) == 0:
            raise ModelLoadError(
                f"{headers[0].path} is damaged: it has attention weights, but its {key} is 0. "
                "Download or convert it again."
            )
