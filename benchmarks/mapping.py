"""`llm.map` alone, and a short chat beside it: python -m benchmarks.mapping [PYTHON]

PYTHON is an interpreter with another version of llamabind, to run the same workloads for comparison.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import llamabind as lb
from benchmarks.harness import SMALL, compare, gguf, seconds

OPTIONS: dict[str, object] = {"max_tokens": 8, "ignore_eos": True, "cache": False}
# It imports only llamabind, so that any version can run it. Each line of input names a workload.
WORKLOADS = """
import json, sys, threading, time
import llamabind as lb

llm = lb.Engine(sys.argv[1], n_ctx=8192, defaults=json.loads(sys.argv[2]))
long_rows = [f"Row {n}." + " word" * 270 for n in range(int(sys.argv[3]))]
short_rows = [f"Name the number {n}." for n in range(4 * len(long_rows))]
runner = llm._dispatcher.worker.runner
step, steps, stepping = runner.step, [], threading.Event()

def counted_step(spans):
    stepping.set()
    drawn = step(spans)
    steps.append(time.monotonic())
    return drawn

def alone(rows):
    began = time.monotonic()
    list(llm.map(rows))
    return {"s": time.monotonic() - began}

def beside():
    mapping = threading.Thread(target=alone, args=[long_rows])
    mapping.start()
    for _ in range(2):  # the first step may come before most rows are prepared
        stepping.clear()
        stepping.wait()
    began = time.monotonic()
    chat = llm.chat("Hi", max_tokens=1)
    chat.result()
    waited = [end for end in steps if began < end <= chat._reply.first_token_at]
    mapping.join()
    return {"s": waited[-1] - began, "steps": len(waited)}

runner.step = counted_step
for name in map(str.strip, sys.stdin):
    cost = beside() if name == "beside" else alone(long_rows if name == "long" else short_rows)
    print(json.dumps(cost), flush=True)
"""


def versions(path: Path, pythons: dict[str, str], rows: int) -> None:
    arguments = ["-c", WORKLOADS, str(path), json.dumps(OPTIONS), str(rows)]
    pipe, outside = subprocess.PIPE, tempfile.gettempdir()  # so that each imports its own package
    children = {
        name: subprocess.Popen(
            [python, *arguments], stdin=pipe, stdout=pipe, bufsize=0, cwd=outside
        )
        for name, python in pythons.items()
    }
    steps: dict[str, list[float]] = {name: [] for name in children}

    def run(name: str, workload: str) -> float:
        child = children[name]
        assert child.stdin and child.stdout
        child.stdin.write(f"{workload}\n".encode())
        cost = json.loads(child.stdout.readline())
        if "steps" in cost:
            steps[name].append(cost["steps"])
        return float(cost["s"])

    for workload, title in {
        "long": f"A map of {rows} rows of 300 tokens, alone",
        "short": f"A map of {4 * rows} short rows, alone",
        "beside": "A short chat's first token, beside the map of long rows",
    }.items():
        compare(title, {name: partial(run, name, workload) for name in children})
    for name, child in children.items():
        print(f"  {name:<44} {min(steps[name])} to {max(steps[name])} steps")
        child.communicate()


if __name__ == "__main__":
    pythons = {"llamabind": sys.executable} | {python: python for python in sys.argv[1:]}
    versions(gguf(f"{SMALL}:Q8_0"), pythons, int(os.environ.get("ROWS", 12)))

    texts = [f"Name the number {n}." for n in range(128)]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with lb.Engine(f"{SMALL}:Q8_0", n_ctx=4096, chat_template=template, defaults=OPTIONS) as llm:
        compare(
            "128 prompts, 8 tokens each",
            {
                "llamabind, map": lambda: seconds(lambda: list(llm.map(texts))),
                "llamabind, all at once": lambda: seconds(
                    lambda: [each.result() for each in list(map(llm.chat, texts))]
                ),
            },
        )
