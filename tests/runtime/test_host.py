import logging
import struct
import sys

import pytest

import llamabind as lb
from llamabind.runtime import host
from tests.support import tiny_path


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs on four cores, with 16 GiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    write(
        {
            f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
            for i in range(8)
        }
    )
    write({"proc/meminfo": f"MemAvailable: {16 << 20} kB\n", "proc/self/cgroup": "0::/a/b\n"})
    return write


@pytest.mark.linux
def test_threads_follow_cores_and_affinity(machine, monkeypatch):
    assert host.default_threads() == 4
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 4, 1})
    assert host.default_threads() == 2


@pytest.mark.linux
def test_efficiency_cores_are_not_counted(machine, monkeypatch):
    machine(
        {
            f"sys/devices/system/cpu/cpu{i}/cpu_capacity": "400" if i % 4 == 3 else "1024"
            for i in range(8)
        }
    )
    assert host.default_threads() == 3
    machine({"sys/devices/cpu_core/cpus": "0-1,4-5"})
    assert host.default_threads() == 2
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {2})  # it was given only a slow one
    assert host.default_threads() == 1


def test_windows_records_of_cores():
    def core(efficiency_class):
        return struct.pack("<IIBB38x", 0, 48, 1, efficiency_class)

    assert host.fast_cores(core(1) * 6 + core(0) * 8) == 6
    assert host.fast_cores(core(0) * 4) == 4


@pytest.mark.linux
def test_threads_follow_an_ancestor_quota(machine):
    machine({"sys/fs/cgroup/a/b/cpu.max": "max 100000", "sys/fs/cgroup/a/cpu.max": "250000 100000"})
    assert host.default_threads() == 2


@pytest.mark.linux
def test_threads_follow_a_version_1_quota(machine):
    machine({"proc/self/cgroup": "3:cpu,cpuacct:/docker/x\n"})
    machine(
        {
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        }
    )
    assert host.default_threads() == 1


@pytest.mark.linux
def test_contexts_fit_the_cgroup_memory(machine, quick):
    machine(
        {
            "sys/fs/cgroup/a/memory.max": str(300 << 20),
            "sys/fs/cgroup/a/memory.stat": f"anon {150 << 20}",
        }
    )
    assert host.available_memory() == 150 << 20
    with pytest.raises(
        lb.BackendError, match=r"8,192 tokens needs 2\d\d MiB.* 150 MiB is available"
    ):
        quick.context(n_ctx=8192)
    with quick.context() as ctx:
        assert ctx.n_ctx == 4096


def test_native_logs_go_to_logging(caplog, capfd):
    with caplog.at_level(logging.INFO, "llamabind"):
        lb.Model(tiny_path("llama")).close()
    assert any(r.name == "llamabind.native" and "n_layer" in r.message for r in caplog.records)
    assert capfd.readouterr() == ("", "")


def test_devices():
    cpu = next(device for device in lb.devices() if device.backend == "cpu")
    assert cpu.name == "cpu"
    assert 0 < cpu.memory_free <= cpu.memory_total
    with pytest.raises(lb.BackendError, match=r"no device cpu:1"):
        lb.Model(tiny_path("llama"), device="cpu:1")
    absent = "cuda" if sys.platform == "darwin" else "metal"
    with pytest.raises(lb.BackendError, match=rf"not built in.*={absent} pip install .*--no-cache"):
        lb.Model(tiny_path("llama"), device=absent)
    with pytest.raises(lb.InvalidInputError, match="device must be"):
        lb.Model(tiny_path("llama"), device="gpu")
