"""`llamabind bench`."""

import json
import os
import platform
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import click

import llamabind as lb
from llamabind.cli.shared import MODEL_HELP, given, placement_options, write

STREAMS = 8
_PROMPT, _ANSWER = 512, 128  # the largest sizes in tokens, which match llama-bench's
_SECONDS = 7  # for each workload
_REPEATS = 3
_TITLES = {"prompt": "a prompt", "one_stream": "one stream", "streams": f"{STREAMS} streams"}

Report = dict[str, Any]


def _rate(run: Callable[[int], int], smallest: int, largest: int) -> Report:
    """Time `run`, which returns a token count, at the largest size that fits in the time limit."""
    deadline, size = time.monotonic() + _SECONDS, min(smallest, largest)
    rates: list[float] = []
    while True:
        began = time.perf_counter()
        tokens = run(size)
        seconds = time.perf_counter() - began
        rates.append(tokens / seconds)
        affordable = int(size * (deadline - time.monotonic()) / seconds)
        if affordable < size or len(rates) == _REPEATS:
            return {"tokens": size, "tokens_per_second": round(statistics.median(rates), 2)}
        if (larger := min(largest, affordable, 8 * size)) > size:
            size, rates = larger, []


def _measure(model: str, options: dict[str, Any]) -> Report:
    from llamabind.backend import system
    from llamabind.runtime import devices, host

    with lb.Engine(model, max_parallel=STREAMS, projector=None, **options) as llm:
        n_ctx, numbers = llm.n_ctx, random.Random(0)
        longest = min(n_ctx, llm.model.n_ctx_train or n_ctx) - 1

        def generate(streams: int, prompt: int, answer: int) -> int:
            prompts = [numbers.choices(range(llm.model.n_vocab), k=prompt) for _ in range(streams)]
            started = [
                llm.generate(tokens, max_tokens=answer, ignore_eos=True, cache=False)
                for tokens in prompts
            ]
            results = [generation.result() for generation in started]
            return sum(result.usage.prompt_tokens + len(result.tokens) - 1 for result in results)

        generate(1, 1, 1)  # a warm-up, which pages the weights in
        most = min(_ANSWER, longest, n_ctx // STREAMS - 1)
        run = {
            "kernels": system.kernels(),
            "prompt": _rate(lambda size: generate(1, size, 1), 16, min(_PROMPT, longest)),
            "one_stream": _rate(lambda size: generate(1, 1, size), 2, most),
            "streams": _rate(lambda size: generate(STREAMS, 1, size), 2, most),
        }
        layers = llm.model.layer_devices
        backends = {"cpu", *(name.partition(":")[0] for name in layers)}
        handles = {name: handle for b in backends for name, handle in devices.handles(b).items()}
        described = {name: devices.describe(name, handles[name]) for name in {"cpu", *layers}}
        return {
            "llamabind": lb.__version__,
            "platform": platform.platform(),
            "model": llm.model.path.name,
            "devices": [
                {"name": name, "description": device.description, "layers": layers.count(name)}
                for name, device in sorted(described.items())
            ],
            "cpu": system.describe_cpu(),
            "threads": options.get("threads") or host.default_threads(),
            "options": options,
            "runs": [run],
        }


def _with_kernels(kernels: str, model: str, options: dict[str, Any]) -> Report:
    """Measure in a child process, because a process chooses its kernels only once."""
    code = (
        "import json, sys; sys.path[:] = sys.argv[2:]; from llamabind.cli.bench import _measure; "
        "print(json.dumps(_measure(*json.loads(sys.argv[1]))))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, json.dumps([model, options]), *sys.path],
        env=os.environ | {"LLAMABIND_KERNELS": kernels},
        stdout=subprocess.PIPE,
    )
    if done.returncode:
        raise click.ClickException(f"The run with LLAMABIND_KERNELS={kernels} failed.")
    run: Report = json.loads(done.stdout.splitlines()[-1])["runs"][0]
    return run


def _show(report: Report) -> None:
    write(f"llamabind  {report['llamabind']} on {report['platform']}\n")
    write(f"model      {report['model']}\n")
    for device in report["devices"]:
        write(f"{device['name']:<10} {device['description']}: {device['layers']} layers\n")
    write(f"CPU        {report['cpu']}\n")
    write(f"threads    {report['threads']}\n")
    for run in report["runs"]:
        write(f"\nkernels    {run['kernels']}\n")
        for key, title in _TITLES.items():
            rate, tokens = run[key]["tokens_per_second"], run[key]["tokens"]
            write(f"{title:<10} {rate:,.1f} tokens/s, over {tokens} tokens\n")


@click.command("bench", epilog=MODEL_HELP)
@click.argument("model")
@placement_options
@click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
def command(model: str, as_json: bool, **options: Any) -> None:
    """Measure a model's speed on this machine.

    It times prompt processing, one generation and 8 parallel generations, in about a minute.
    On a CPU it measures both llamabind's kernels and llama.cpp's.
    """
    from llamabind.backend import system

    report = _measure(model, options := given(options))
    if len(report["devices"]) == 1:
        for kernels in system.available_kernels():
            if kernels != system.kernels():
                report["runs"].append(_with_kernels(kernels, model, options))
    if as_json:
        write(json.dumps(report) + "\n")
    else:
        _show(report)
