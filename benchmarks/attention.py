"""What a prefix that all streams share adds to a step: python -m benchmarks.attention"""

from functools import partial

from benchmarks.contenders import Contender, Library
from benchmarks.engine import Requests, exactly, request
from benchmarks.harness import SMALL, compare, gguf

STREAMS, STEPS, SHARED = 16, 24, 1536


def step_behind(engine: Contender, prefix: list[int]) -> float:
    """Seconds for one step of all streams. Their prompts are cached, and their first step is left out."""

    def streams(tokens: int) -> Requests:
        own = [request(2, tokens, i) for i in range(STREAMS)]
        return [{**one, "prompt": prefix + one["prompt"]} for one in own]

    engine.run(streams(1))
    short, _ = engine.run(streams(1))
    long, answers = engine.run(requests := streams(1 + STEPS))
    assert exactly(requests, answers)
    return (long - short) / STEPS


def shared() -> None:
    for source in f"{SMALL}:Q8_0", "llama8b":
        start = partial(Library, "llamabind", gguf(source), n_ctx=4096)
        with start() as alone, start() as behind:
            behind.run([prefix := request(SHARED, 1)])
            runs = {
                "no prefix": partial(step_behind, alone, []),
                f"behind {SHARED} shared tokens": partial(step_behind, behind, prefix["prompt"]),
            }
            compare(f"{source}, a step of {STREAMS} streams", runs)


if __name__ == "__main__":
    shared()
