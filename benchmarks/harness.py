"""Run contenders in turn, so that the machine's noise falls on all alike, and print ratios."""

import compileall
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import llamabind as lb
from llamabind.runtime.host import default_threads

PEERS = Path(os.environ.get("PEERS_DIR") or Path(__file__).parents[1] / "build" / "peers" / "bin")
ROUNDS = int(os.environ.get("ROUNDS", 6))
SETTLE = 0.3  # seconds for which the last contender's threads may go on spinning
THREADS = default_threads()
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

compileall.compile_dir(Path(lb.__file__).parent, quiet=1)  # as pip does, and did for the peers


def gguf(source: str) -> Path:
    with lb.Model(source, vocab_only=True) as model:
        return model.path


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(
    title: str, contenders: dict[str, Callable[[], float]], unit: str = "s"
) -> dict[str, float]:
    """Each contender returns its cost. Prints the medians, and each as a multiple of the first's."""
    costs: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if round_ % 2 else -1]:
            time.sleep(SETTLE)
            cost = contenders[name]()
            if round_:  # the first round warms up
                costs[name].append(cost)
    medians = {name: statistics.median(values) for name, values in costs.items()}
    ours = next(iter(costs.values()))
    print(f"\n{title}")
    for name, values in costs.items():
        ratio = statistics.median(theirs / mine for theirs, mine in zip(values, ours, strict=True))
        spread = f"{min(values):.3f} to {max(values):.3f}"
        print(f"  {name:<44} {medians[name]:8.3f} {unit} ({spread})  x{ratio:.2f}", flush=True)
    return medians


def llama_bench(path: Path, *, prompt: int = 0, generate: int = 0, depth: int = 0) -> float:
    """Seconds for one run, after llama-bench's own warm-up."""
    sizes = ["-p", prompt, "-n", generate, "-d", depth, "-t", THREADS, "-r", 2]
    command = [PEERS / "llama-bench", "-m", path, *map(str, sizes), "-o", "json"]
    [result] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(result["samples_ns"][-1]) / 1e9
