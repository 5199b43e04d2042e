import json
import time

import pytest

from llamabind.backend import system
from llamabind.cli import bench
from tests.cli.test_commands import run
from tests.support import tiny_path

WORKLOADS = ["prompt", "one_stream", "streams"]


def test_a_cpu_is_timed_with_each_choice_of_kernels():
    report = json.loads(run("bench", tiny_path("llama"), "--device=cpu", "--json").stdout)
    assert [(device["name"], device["layers"]) for device in report["devices"]] == [("cpu", 2)]
    kernels = [each["kernels"] for each in report["runs"]]
    assert kernels[0] == system.kernels()
    assert sorted(kernels) == sorted({"upstream", *system.available_kernels()})
    assert all(each[name]["tokens_per_second"] > 0 for each in report["runs"] for name in WORKLOADS)


def test_placement_flags_reach_the_model(gpu):
    printed = run(
        "bench", tiny_path("llama"), "--gpu-layers=2", "--n-ctx=256", "--threads=1"
    ).stdout
    assert "cuda:0     A stand-in: 1 layers" in printed
    assert "threads    1\n" in printed
    assert printed.count("tokens/s") == 3
    assert "lacks kv_type" in run("bench", tiny_path("llama"), "--kv-type=iq4_nl").stderr


@pytest.mark.parametrize(("speed", "size"), [(5000, 512), (10, 54), (0.5, 16)])
def test_the_work_shrinks_to_the_time(monkeypatch, speed, size):
    now = 0

    def work(tokens):
        nonlocal now
        now += tokens / speed
        return tokens

    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: now)
    assert bench._rate(work, 16, 512) == {"tokens": size, "tokens_per_second": speed}
    assert now <= max(bench._SECONDS, 16 / speed)
