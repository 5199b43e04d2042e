"""The portable build beside the native one."""

from functools import partial

from benchmarks.contenders import Library
from benchmarks.engine import Field, race, request
from benchmarks.harness import MAIN, gguf

if __name__ == "__main__":
    builds: Field = {
        f"llamabind, {preset}": partial(Library, "llamabind", gguf(MAIN), preset, n_ctx=1024)
        for preset in ("portable", "cpu")
    }
    race("One stream, 32 tokens", builds, lambda n: [request(1, 32, n)])
    race("A prompt of 256 tokens", builds, lambda n: [request(256, 1, n)])
