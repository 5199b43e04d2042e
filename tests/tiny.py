"""Makes the tiny models in a folder: `python -m tests.tiny GENERATOR FOLDER`.

Upstream's generator draws every tensor around 0. With norms and scales that small, a layer adds next
to nothing to a token's own embedding, and a test could not tell one history from another.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import gguf

from llamabind.capi import _loader
from tests.support import rewrite_gguf

ARCHITECTURES = (
    *("llama", "gpt2", "gemma2", "mamba", "lfm2", "qwen35", "qwen2vl"),
    *("qwen3next", "glm4moe", "cohere2moe", "deepseek41"),
)


def generate(generator, folder, architectures=ARCHITECTURES):
    """With no architectures, it makes all that upstream can."""
    folder.mkdir(parents=True, exist_ok=True)
    command = [os.path.abspath(generator), "--seed", "1", "--stdev", "0.1", "-o", folder.absolute()]
    if architectures:
        command += ["--arch", f"^({'|'.join(architectures)})$"]
    # It looks for the CPU backend in its working directory.
    subprocess.run(command, cwd=_loader.folder(), check=True, capture_output=True)
    return sorted(folder.glob("*.gguf"))


def sensitize(path):
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if path.name.startswith("gemma") and re.search(r"\.post_\w+_norm", tensor.name):
            tensor.data[...] = 8  # its embeddings are scaled up, and would predict themselves
        elif re.search(r"norm\.weight$|\.(\w_|input_)?scale$", tensor.name):
            tensor.data[...] = 1
        elif tensor.name.endswith("ssm_conv1d.weight"):
            tensor.data[...] *= 5  # or little would reach a recurrent state


def shrink_state(path, size=16):
    """Give a Mamba the real ones' size of state. With upstream's 128 it is ten times slower."""
    reader, tensors = gguf.GGUFReader(path), {}
    rank = reader.fields["mamba.ssm.time_step_rank"].contents()
    for tensor in reader.tensors:
        if tensor.name.endswith("ssm_a"):
            tensors[tensor.name] = tensor.data[:, :size].copy()
        elif tensor.name.endswith("ssm_x.weight"):
            tensors[tensor.name] = tensor.data[: rank + 2 * size]
    smaller = rewrite_gguf(path, path.with_suffix(".new"), {"mamba.ssm.state_size": size}, tensors)
    smaller.replace(path)


if __name__ == "__main__":
    for model in generate(sys.argv[1], Path(sys.argv[2])):
        if model.name == "mamba-dense.gguf":
            shrink_state(model)
        sensitize(model)
