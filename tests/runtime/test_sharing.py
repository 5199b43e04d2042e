"""A context's threads, beside other programs."""

import os

import pytest

from llamabind.runtime import host
from tests.support import SMOL, run_python

pytestmark = [pytest.mark.linux, pytest.mark.alone]


@pytest.mark.skipif(host.usable_cpus() < 2, reason="needs two cores")
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs the waits of threads")
def test_they_give_way_and_come_back():
    code = """
    import subprocess
    from llamabind.capi import lib

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    ctx = lb.Model(sys.argv[1], device="cpu").context(n_ctx=256, threads=2)

    def run_until(threads):
        deadline = time.monotonic() + 50
        while lib.llama_n_threads(ctx._runner.raw) != threads:
            assert time.monotonic() < deadline, f"it never had {threads}"
            ctx.memory.clear()
            ctx.decode([1000])
        ctx.decode([2000])
        return ctx.logits().argmax()

    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        alone = run_until(1)
    finally:
        busy.kill()
    print(run_until(2) == alone)
    """
    assert run_python(code, f"{SMOL}:Q8_0") == "True"


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs the waits of threads")
def test_the_first_step_already_has_no_thread_too_many():
    code = """
    from llamabind.capi import lib

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    ctx = lb.Model(sys.argv[1], device="cpu").context(n_ctx=256, threads=2)
    ctx.decode([1000])
    print(lib.llama_n_threads(ctx._runner.raw))
    """
    assert run_python(code, f"{SMOL}:Q8_0") == "1"


@pytest.mark.skipif(host.usable_cpus() < 2, reason="needs two cores")
@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs the waits of threads")
def test_programs_that_take_turns_each_get_all_cores():
    code = """
    import subprocess
    from llamabind.capi import lib

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    ctx = lb.Model(sys.argv[1], device="cpu").context(n_ctx=256, threads=2)
    spin = [sys.executable, "-c", "import time\\nwhile time.process_time() < 0.5: pass"]

    def step():
        ctx.memory.clear()
        ctx.decode([1000])
        return lib.llama_n_threads(ctx._runner.raw)

    def others_turn():
        for other in [subprocess.Popen(spin) for _ in range(2)]:
            other.wait()
        return step()

    while step() > 1:
        subprocess.Popen(spin)
        time.sleep(0.25)
    print(any(others_turn() == 2 for _ in range(10)))
    """
    assert run_python(code, f"{SMOL}:Q8_0") == "True"
