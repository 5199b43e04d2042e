"""Run contenders in turn, so that the machine's noise falls on all alike, and print ratios."""

import compileall
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import llamabind as lb
from benchmarks.families import FAMILIES
from llamabind.runtime.host import default_threads

BUILD = Path(__file__).parents[1] / "build"
PEERS = Path(os.environ.get("PEERS_DIR") or BUILD / "peers" / "bin")
ROUNDS = int(os.environ.get("ROUNDS", 6))
SETTLE = 0.3  # seconds for which the last contender's threads may go on spinning
THREADS = default_threads()
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAIN = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_K_M"
PEER_PROGRAMS = PEERS.parents[1] / "bench-env" / "bin"

compileall.compile_dir(Path(lb.__file__).parent, quiet=1)  # as pip does, and did for the peers


def gguf(source: str) -> Path:
    """The file of a model, or of one of the families' slices, such as "gemma4:Q4_0"."""
    family, _, main = source.partition(":")
    if family in FAMILIES:
        path = BUILD / "slices" / f"{source.replace(':', '-')}.gguf"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            FAMILIES[family](path, main or None).close()
        return path
    with lb.Model(source, vocab_only=True) as model:
        return model.path


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(
    title: str, contenders: dict[str, Callable[[], float]], unit: str = "s", *, once: bool = False
) -> dict[str, float]:
    """Each contender returns its cost. Prints the medians, and each as a multiple of the first's.

    Work that takes minutes is run `once`, with no round to warm up. The multiples are also saved in
    the JSON file that the environment variable RESULTS names.
    """
    costs: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in [1] if once else range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if round_ % 2 else -1]:
            time.sleep(SETTLE)
            cost = contenders[name]()
            if round_:  # the first round warms up
                costs[name].append(cost)
    medians = {name: statistics.median(values) for name, values in costs.items()}
    ours = next(iter(costs.values()))
    print(f"\n{title}")
    ratios = {}
    for name, values in costs.items():
        ratio = statistics.median(theirs / mine for theirs, mine in zip(values, ours, strict=True))
        ratios[name] = round(ratio, 2)
        spread = f"{min(values):.3f} to {max(values):.3f}"
        print(f"  {name:<44} {medians[name]:8.3f} {unit} ({spread})  x{ratio:.2f}", flush=True)
    if file := os.environ.get("RESULTS"):
        saved = json.loads(Path(file).read_text()) if Path(file).exists() else {}
        Path(file).write_text(json.dumps(saved | {title: ratios}, indent=2) + "\n")
    return medians


def llama_bench(path: Path, *, prompt: int = 0, generate: int = 0, depth: int = 0) -> float:
    """Seconds for one run after llama-bench's own warm-up; for a small step, the median of five."""
    sizes = [
        "-p",
        prompt,
        "-n",
        generate,
        "-d",
        depth,
        "-t",
        THREADS,
        "-r",
        5 if 0 < prompt < 64 else 1,
    ]
    command = [PEERS / "llama-bench", "-m", path, *map(str, sizes), "-o", "json"]
    [result] = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(statistics.median(result["samples_ns"])) / 1e9


def dasllama(path: Path, *, prompt: int = 0, generate: int = 0) -> float:
    """The same for dasllama. It writes a copy of the model beside the file, so it is given a link."""
    link = BUILD / "dasllama" / path.name
    link.parent.mkdir(exist_ok=True)
    if not link.exists():
        link.symlink_to(path)
    sizes = ["-p", prompt, "-n", generate, "-t", THREADS, "-r", 1]
    command = [PEER_PROGRAMS / "dasllama-bench", "-m", link, *map(str, sizes), "-o", "md"]
    output = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    [rate] = re.findall(r"\| +(?:pp|tg)\d+ +\| +([\d.]+)", output)
    return (prompt + generate) / float(rate)
