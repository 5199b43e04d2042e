"""Build for this machine's GPU, test and time the build, and write one report.

Run it again to resume: a stage that has passed is not repeated. It needs only Python's own library,
and no network in a folder that `make gpu-pack` made. With the preset `cpu` it is a rehearsal, in
which an RPC worker stands in for the GPU. With LLAMABIND_LIB_DIR it compiles nothing, and takes
the libraries and programs of a build that was made elsewhere.
"""

import argparse
import itertools
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "wheels"
PREBUILT = os.environ.get("LLAMABIND_LIB_DIR")
TOOLS = ["scikit-build-core", "cffi", "pcpp", "pytest", "pytest-timeout", "hypothesis"]
TOOLS.append("nvidia-nvml-dev==13.0.*")  # one header, which some toolkits lack
CHECKS = ["logits", "state_machine", "options", "embeddings", "images", "constraints"]
CHECKS += ["saved_state", "threads", "exit", "isolation", "fork"]
MEMORY_CHECKS = ["memory", "offload"]  # these read the card's free memory, so each runs alone
WORKLOADS = ["one", "prompt", "many", "constrained"]
STAGE_SECONDS = 470  # after which a stage is stopped; a build goes on from there next time


class Stage(NamedTuple):
    name: str
    commands: list
    needed: bool = False  # whether the later stages depend on it
    is_build: bool = False
    alone: bool = True  # or else beside its neighbours that are not


def libraries(folder):
    return Path(PREBUILT).absolute() if PREBUILT else folder / "lib"


def environment(preset, folder):
    env = os.environ | {
        "LLAMABIND_TEST_DEVICE": "rpc" if preset == "cpu" else f"{preset}:0",
        "LLAMABIND_TEST_MODELS": str(folder),
        "PEERS_DIR": str(libraries(folder)),
        "PYTHONUNBUFFERED": "1",
    }

    def extend(name, *folders):
        env[name] = os.pathsep.join(map(str, filter(None, [env.get(name), *folders])))

    # cuBLAS may have come with torch, if the toolkit has none.
    packages = Path(sysconfig.get_path("platlib"))
    extend("CMAKE_PREFIX_PATH", packages)
    if PREBUILT:
        env["LLAMABIND_LIB_DIR"] = str(libraries(folder))
        extend("LD_LIBRARY_PATH", libraries(folder), *packages.glob("nvidia/cu13/lib"))
    else:
        env["LLAMABIND_BACKEND"] = preset
    if preset == "cpu":
        env |= {"ROUNDS": "1", "PROMPT_TOKENS": "128"}
    return env


def stages(preset, folder):
    """In the order of their worth, since the machine may be lost before the end."""
    python = folder / "env/bin/python"
    venv = [sys.executable, "-m", "venv", folder / "env"]
    pip = [python, "-m", "pip", "install"]
    if WHEELS.is_dir():  # pip runs from its own wheel, since some Pythons lack ensurepip
        venv.append("--without-pip")
        pip = [python, next(WHEELS.glob("pip-*.whl")) / "pip", "install", "--no-index"]
        pip.append(f"--find-links={WHEELS}")
    # A user's own command, but for a build folder that stays, so that it can be resumed.
    install = [*pip, "--verbose", "--no-build-isolation", ROOT]
    install += [f"-Cbuild-dir={folder}", "-Ccmake.define.LLAMABIND_PEERS=ON"]

    def build(*targets):
        return [] if PREBUILT else [["cmake", "--build", folder, "--target", *targets]]

    generator = libraries(folder).with_name("test-llama-archs")
    models = [
        *build(generator.name),
        [python, "-m", "tests.tiny", generator, ROOT / "build/tiny"],
        [python, "-m", "tests.gpu.models", folder, preset],
    ]
    pytest = [python, "-m", "pytest", "-q", "-s", "-m", "slow", "tests/gpu/test_device.py", "-k"]
    kernels = [python, "-m", "pytest", "-q", "tests/kernels", "-k", "right or rounded"]
    command, timing = [python, "-m", "llamabind"], [python, "-m", "benchmarks.gpu"]
    return [
        Stage("make an environment", [venv, [*pip, "--quiet", *TOOLS]], needed=True),
        Stage("pip install", [install], needed=True, is_build=True),
        Stage("doctor", [[*command, "doctor"]]),
        Stage("make models", models, needed=True),
        *(Stage(f"check {name}", [[*pytest, f"test_{name}"]], alone=False) for name in CHECKS),
        Stage("check the CPU kernels", [kernels], alone=False),
        *(Stage(f"check {name}", [[*pytest, f"test_{name}"]]) for name in MEMORY_CHECKS),
        Stage("bench", [[*command, "bench", folder / "full.gguf"]]),
        Stage("build the peers", build("llama-bench", "llama-server"), True, is_build=True),
        *(Stage(f"time {name}", [[*timing, folder / "full.gguf", name]]) for name in WORKLOADS),
        Stage("race the CPU kernels", [[*timing, folder / "wide.gguf", "kernels"]]),
    ]


def run(stage, log, env, deadline):
    """Returns "passed", "failed" or "unfinished"."""
    with log.open("w") as output:
        for command in stage.commands:
            try:
                process = subprocess.Popen(
                    command, cwd=ROOT, env=env, stdout=output, stderr=output, start_new_session=True
                )
            except OSError as error:
                print(error, file=output)
                return "failed"
            try:
                if process.wait(max(0, deadline - time.monotonic())):
                    return "failed"
            except subprocess.TimeoutExpired:
                return "unfinished"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGTERM)  # ninja then removes half-made files
                    process.wait()
    return "passed"


def describe_machine():
    lines = [f"{platform.platform()}, {os.cpu_count()} CPUs"]
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    for command in (query, ["nvcc", "--version"]):
        if shutil.which(command[0]):
            printed = subprocess.run(command, capture_output=True, text=True).stdout
            lines += printed.splitlines()[-2:]
    return lines


def write_report(folder, preset, plan, results):
    lines = [f"# GPU check: {preset}", "", *(f"- {line}" for line in describe_machine()), ""]
    lines += ["| Stage | Result | Seconds |", "|---|---|---|"]
    details = []
    for stage in plan:
        result, seconds = results.get(stage.name, ("not run", 0))
        lines.append(f"| {stage.name} | {result} | {seconds:.0f} |")
        if stage.name in results and not (stage.needed and result == "passed"):
            text = (folder / f"{stage.name}.log").read_text(errors="replace").strip()
            details += ["", f"## {stage.name}", "", "```", *text.splitlines()[-80:], "```"]
    replace(folder / "report.md", "\n".join([*lines, *details, ""]))


def replace(path, text):
    scratch = path.with_suffix(".new")
    scratch.write_text(text)
    scratch.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="cuda", choices=["cuda", "vulkan", "cpu"])
    parser.add_argument("--minutes", type=float, default=1e6, help="stop after this long")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes
    folder = ROOT / "build" / f"gpu-check-{options.preset}"
    folder.mkdir(parents=True, exist_ok=True)
    env = environment(options.preset, folder)

    state, plan = folder / "stages.json", stages(options.preset, folder)
    results = json.loads(state.read_text()) if state.exists() else {}
    lock = threading.Lock()

    def attempt(stage):
        """Returns whether the later stages can run."""
        result, seconds = results.get(stage.name, ("not run", 0))
        while result != "passed" and (began := time.monotonic()) < end:
            seconds = seconds if stage.is_build else 0
            result = run(stage, folder / f"{stage.name}.log", env, min(end, began + STAGE_SECONDS))
            seconds += time.monotonic() - began
            with lock:
                results[stage.name] = result, seconds
                replace(state, json.dumps(results))
                write_report(folder, options.preset, plan, results)
                print(f"{stage.name}: {result} after {seconds:.0f} s", flush=True)
            if not (stage.is_build and result == "unfinished"):
                break
        return result == "passed" or not stage.needed

    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for alone, group in itertools.groupby(plan, lambda stage: stage.alone):
            if not all((map if alone else pool.map)(attempt, group)):
                break
    print(f"The report is {folder / 'report.md'}")
    if any(results.get(stage.name, [None])[0] != "passed" for stage in plan):
        sys.exit("Not every stage has passed. Run it again to resume.")


if __name__ == "__main__":
    main()
