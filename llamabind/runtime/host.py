"""How many CPU cores and how much RAM this process may use."""

import ctypes
import math
import os
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders whose limits apply to us: our cgroup's and its ancestors', version 1 or 2."""
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield ROOT / "sys/fs/cgroup" / controllers / folder


def _affinity() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    if sys.platform == "win32" and (os.cpu_count() or 1) <= 64:  # a mask covers no more
        import psutil

        return set(psutil.Process().cpu_affinity())
    return set(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    """How many threads can run at once, by affinity and cgroup quota."""
    limits = [len(_affinity())]
    for folder in _cgroups("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(max(1, math.floor(int(quota) / int(period))))
    return min(limits)


def _cpu_list(text: str) -> set[int]:
    """The CPUs in a list such as "0-3,8"."""
    ranges = [part.partition("-") for part in text.split(",") if part]
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _without_efficiency_cores(cpus: set[int]) -> set[int]:
    """Intel's hybrid CPUs list their fast cores, and Arm's give each core a capacity."""
    if fast := cpus & _cpu_list(_read(ROOT / "sys/devices/cpu_core/cpus")):
        return fast
    folder = ROOT / "sys/devices/system/cpu"
    capacity = {cpu: int(_read(folder / f"cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    return {cpu for cpu in cpus if 2 * capacity[cpu] > max(capacity.values())}


def _physical_cores() -> int:
    """Count only performance cores, because every thread waits for the slowest."""
    if sys.platform == "darwin":
        for key in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
            count = subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True).stdout
            if count.strip().isdigit():
                return int(count)
    if sys.platform == "win32":
        return fast_cores(_windows_cores()) or max(1, len(_affinity()) // 2)
    folder, cpus = ROOT / "sys/devices/system/cpu", _without_efficiency_cores(_affinity())
    return len({_read(folder / f"cpu{i}/topology/thread_siblings_list") or i for i in cpus})


def _windows_cores() -> bytes:
    """What `GetLogicalProcessorInformationEx` says of each core."""
    if sys.platform != "win32":
        return b""
    ask, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_ulong()
    ask(0, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(0, records, ctypes.byref(size)) else b""


def fast_cores(records: bytes) -> int:
    """Count the cores in Windows' highest efficiency class, which are the fastest ones."""
    classes, offset = [], 0
    while offset < len(records):
        size, efficiency_class = struct.unpack_from("<4xIxB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return classes.count(max(classes, default=0))


def default_threads() -> int:
    return min(_physical_cores(), usable_cpus())


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def available_memory() -> int | None:
    """The bytes that can be allocated without swapping or hitting a cgroup limit, or None if unknown."""
    if sys.platform != "linux":
        import psutil

        memory = psutil.virtual_memory()
        # macOS compresses other programs' memory on demand, and counts little of it as available.
        return int(memory.total - memory.wired if sys.platform == "darwin" else memory.available)
    limits = []
    if kib := _figures(ROOT / "proc/meminfo").get("MemAvailable"):
        limits.append(kib * 1024)
    for folder in _cgroups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The kernel can reclaim the page cache, so it does not count as used.
            stat = _figures(folder / "memory.stat")
            limits.append(max(0, int(limit) - stat.get("anon", stat.get("total_rss", 0))))
    return min(limits, default=None)
