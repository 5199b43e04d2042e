"""The llama.cpp messages and names that we match on. cmake/assumptions.json lists where each comes from."""

import logging
import re

LOG_LEVELS = {1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}
OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate")
NO_BACKEND = re.compile(r"failed to initialize \S+ backend")
CPU_FEATURES = "CPU : "
EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_UNKNOWN = {
    "architecture": re.compile(r"unknown model architecture: ('.*?')"),
    "projector type": re.compile(r"unknown projector type: (\S+)"),
    "tensor type": re.compile(r"has invalid ggml type (\d+)"),
}


def too_new(reason: str) -> str | None:
    """A clearer message, if the file uses a feature that this version of llama.cpp does not know."""
    for kind, pattern in _UNKNOWN.items():
        if found := pattern.search(reason):
            return (
                f"it has an unknown {kind}, {found[1][:100].rstrip(';')}. Unless the file is damaged, it needs a newer "
                "llama.cpp: upgrade llamabind, or install it with LLAMABIND_LLAMA_CPP set to a later tag or a checkout."
            )
    return None


def template_fault(reason: str) -> str:
    """A chat template's error message, without the names of llama.cpp's functions around it."""
    return reason.split("error: ", 1)[-1].partition("; common_chat")[0]
