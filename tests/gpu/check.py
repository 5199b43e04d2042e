"""Build for this machine's GPU, test and time the build, and write one report.

Run it again to resume: a stage that has passed is not repeated, and a build goes on between calls.
It needs only Python's own library, and no network in a folder that `make gpu-pack` made. With the
preset `cpu` it is a rehearsal, in which an RPC worker stands in for the GPU. With LLAMABIND_LIB_DIR
it compiles nothing, and takes the libraries and programs of a build that was made elsewhere.
"""

import argparse
import fcntl
import itertools
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "wheels"
PREBUILT = os.environ.get("LLAMABIND_LIB_DIR")
TOOLS = ["scikit-build-core", "cffi", "pcpp", "pytest", "pytest-timeout", "hypothesis"]
TOOLS.append("nvidia-nvml-dev==13.0.*")  # one header, which some toolkits lack
CHECKS = ["state_machine", "options", "embeddings", "images", "constraints"]
CHECKS += ["saved_state", "threads", "exit", "isolation", "fork"]
MEMORY_CHECKS = ["memory", "offload"]  # these read the card's free memory, so each runs alone
STAGE_SECONDS = 470  # after which any stage but a build is stopped
EARLY_SECONDS = 150  # for an early stage's first try, so that a hang leaves time for the others


class Stage(NamedTuple):
    name: str
    commands: list
    needs: tuple = ()  # the stages that must have passed
    is_build: bool = False
    alone: bool = True  # or else beside its neighbours that are not
    first_limit: float = STAGE_SECONDS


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
    tiny = [*build(generator.name), [python, "-m", "tests.tiny", generator, ROOT / "build/tiny"]]
    large = [python, "-m", "tests.gpu.models", folder, preset]
    pytest, command = [python, "-m", "pytest", "-q"], [python, "-m", "llamabind"]
    installed, has_large = ("pip install",), ("make the large models",)
    has_models = (*has_large, "make the tiny models")

    def check(name, **options):
        test = [*pytest, "-s", "-m", "slow", "tests/gpu/test_device.py", "-k", f"test_{name}"]
        return Stage(f"check {name}", [test], has_models, **options)

    def race(name, model="full.gguf", **options):
        timing = [python, "-m", "benchmarks.gpu", folder / model, name]
        return Stage(f"time {name}", [timing], (*has_large, "build the peers"), **options)

    kernels = [*pytest, "tests/kernels", "-k", "right or rounded"]
    return [
        Stage("make an environment", [venv, [*pip, "--quiet", *TOOLS]]),
        Stage("pip install", [install], ("make an environment",), is_build=True),
        Stage("doctor", [[*command, "doctor"]], installed, first_limit=30),
        Stage("make the large models", [large], installed),
        Stage("build the peers", build("llama-bench", "llama-server"), installed, is_build=True),
        race("defaults", first_limit=EARLY_SECONDS),
        race("full_cache", first_limit=EARLY_SECONDS),
        Stage("make the tiny models", tiny, installed, is_build=not PREBUILT),
        check("logits", first_limit=EARLY_SECONDS),
        *(race(name, first_limit=EARLY_SECONDS) for name in ("one", "prompt", "many")),
        *(check(name, alone=False) for name in CHECKS),
        Stage("check the CPU kernels", [kernels], has_models, alone=False),
        *map(check, MEMORY_CHECKS),
        Stage("bench", [[*command, "bench", folder / "full.gguf"]], has_large),
        race("constrained"),
        race("kernels", "wide.gguf"),
    ]


def start(stage, log, env, *, ending="", **options):
    """Starts the stage's commands in a process group of their own."""
    script = " && ".join(shlex.join(map(str, command)) for command in stage.commands) or "true"
    with log.open("w") as output:
        options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(
            script + ending, shell=True, cwd=ROOT, env=env, start_new_session=True, **options
        )


def run(stage, log, env, deadline):
    """Returns the result and the seconds. At the deadline the stage is stopped, "unfinished"."""
    began, process = time.monotonic(), start(stage, log, env)
    try:
        result = "failed" if process.wait(max(0, deadline - began)) else "passed"
    except subprocess.TimeoutExpired:
        result = "unfinished"
    finally:
        with suppress(ProcessLookupError):  # a server left running would keep its GPU memory
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return result, time.monotonic() - began


def run_detached(stage, log, env, deadline):
    """The same for a build, which outlives this process. A later call waits for that same build.

    The build holds a lock while it runs, and writes its exit status to a file when it ends.
    """
    status, group = log.with_suffix(".status"), log.with_suffix(".pid")

    def take(lock):
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    with log.with_suffix(".lock").open("w") as lock:
        if take(lock) and not status.exists():
            ending = f"; echo $? >{shlex.quote(str(status))}"
            process = start(stage, log, env, ending=ending, pass_fds=[lock.fileno()])
            group.write_text(str(process.pid))
            threading.Thread(target=process.wait, daemon=True).start()
    began = group.stat().st_mtime
    with log.with_suffix(".lock").open("w") as lock:
        while not take(lock):
            if time.monotonic() >= deadline:
                print(f"The build goes on. To stop it: kill -- -{group.read_text()}")
                return "unfinished", time.time() - began
            time.sleep(0.05)
    if not status.exists():  # it was killed
        return "failed", time.time() - began
    code, ended = status.read_text().strip(), status.stat().st_mtime
    status.unlink()
    return "passed" if code == "0" else "failed", max(0, ended - began)


def run_plan(plan, folder, env, end, report):
    """Runs what has not passed until `end`, and calls `report` with the results after each stage.

    A stage that failed or timed out is tried again only after all the others have had their turn.
    """
    state, lock = folder / "stages.json", threading.Lock()
    results = json.loads(state.read_text()) if state.exists() else {}
    needed, failed_now = {name for stage in plan for name in stage.needs}, set()

    def result_of(name):
        return results.get(name, ["not run"])[0]

    def attempt(is_retry, stage):
        before = result_of(stage.name)
        waits = before in ("failed", "timed out") and stage.name not in needed and not is_retry
        is_ready = all(result_of(name) == "passed" for name in stage.needs)
        is_settled = before == "passed" or stage.name in failed_now
        if is_settled or waits or not is_ready or time.monotonic() >= end:
            return
        log, limit = folder / f"{stage.name}.log", STAGE_SECONDS if is_retry else stage.first_limit
        if stage.is_build:
            result, seconds = run_detached(stage, log, env, end)
        else:
            deadline = min(end, time.monotonic() + limit)
            result, seconds = run(stage, log, env, deadline)
            if result == "unfinished" and deadline < end:
                result = "timed out"
        with lock:
            if result == "failed" or (result == "timed out" and limit == STAGE_SECONDS):
                failed_now.add(stage.name)
            results[stage.name] = result, seconds
            replace(state, json.dumps(results))
            report(results)
            print(f"{stage.name}: {result} after {seconds:.0f} s", flush=True)

    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        for is_retry in (False, True):
            for alone, group in itertools.groupby(plan, lambda stage: stage.alone):
                list((map if alone else pool.map)(partial(attempt, is_retry), group))
    return all(result_of(stage.name) == "passed" for stage in plan)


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
    details, needed = [], {name for stage in plan for name in stage.needs}
    for stage in plan:
        result, seconds = results.get(stage.name, ("not run", 0))
        lines.append(f"| {stage.name} | {result} | {seconds:.0f} |")
        if stage.name in results and not (stage.name in needed and result == "passed"):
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
    env, plan = environment(options.preset, folder), stages(options.preset, folder)
    passed = run_plan(plan, folder, env, end, partial(write_report, folder, options.preset, plan))
    print(f"The report is {folder / 'report.md'}")
    if not passed:
        sys.exit("Not every stage has passed. Run it again to resume.")


if __name__ == "__main__":
    main()
