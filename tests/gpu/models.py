"""Random Llamas as wide as an 8B: `python -m tests.gpu.models FOLDER PRESET`."""

import sys
from pathlib import Path

from benchmarks.slices import Shape, write

if __name__ == "__main__":
    folder, rehearsal = Path(sys.argv[1]), sys.argv[2] == "cpu"
    write(folder / "wide.gguf", Shape(2, 4096))  # shallow enough for the CPU to be the reference
    write(folder / "full.gguf", Shape(1, 4096) if rehearsal else Shape(32, 128256))
