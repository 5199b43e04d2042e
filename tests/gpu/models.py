"""Random Llamas as wide as an 8B: `python -m tests.gpu.models FOLDER PRESET`."""

import sys
from pathlib import Path

from benchmarks.slices import Shape, llama

if __name__ == "__main__":
    folder, rehearsal = Path(sys.argv[1]), sys.argv[2] == "cpu"
    llama(
        folder / "wide.gguf", Shape(2, 4096)
    ).close()  # shallow enough for the CPU to be the reference
    llama(folder / "full.gguf", Shape(1, 4096) if rehearsal else Shape(32, 128256)).close()
