import io
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.engine.isolation import supervisor, wire
from tests.chat.test_tools import QWEN, weather
from tests.core.test_lifetime import assert_refuses_everything
from tests.engine.prepare.test_constraints import Person
from tests.support import (
    python_command,
    rpc_workers,
    run_python,
    template,
    tiny_path,
    until,
)

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, any signal ends a process outright


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_classes_tools_and_the_cache_cross(quick, tmp_path):
    with lb.IsolatedEngine(quick.path, n_ctx=2048, chat_template=template(QWEN)) as llm:
        assert isinstance(
            llm.chat("Ann, 31, of Paris.", schema=Person, temperature=0).result().parsed, Person
        )
        options = {
            "tools": [weather],
            "tool_choice": "weather",
            "parallel_tool_calls": False,
            "temperature": 0,
        }
        [call] = llm.chat("What is the weather in Paris?", **options).result().tool_calls
        assert call.arguments == {"city": "Paris"}
        llm.save_cache(tmp_path / "cache")
        os.kill(llm.pid, KILL)
        until(lambda: not alive(llm.pid))
        llm.load_cache(tmp_path / "cache")
        assert (
            llm.chat("What is the weather in Rome?", **options).result().usage.cached_tokens > 100
        )
        pid = llm.pid
    assert not alive(pid)
    assert_refuses_everything(llm)


@pytest.mark.parametrize("number", [KILL, signal.SIGABRT], ids=lambda number: number.name)
def test_a_crash_is_an_exception_and_the_next_request_works(quick, number):
    with lb.IsolatedEngine(quick.path, n_ctx=2048) as llm:
        first, running = llm.pid, [llm.generate("Once", ignore_eos=True) for _ in range(2)]
        next(running[1])
        os.kill(first, number)
        cause = f"status {number.value}" if sys.platform == "win32" else number.name
        for generation in running:
            with pytest.raises(lb.WorkerCrashedError, match=cause) as caught:
                generation.result()
        assert number == KILL or sys.platform == "win32" or "Aborted" in str(caught.value)
        assert llm.generate("Once", max_tokens=1).result().tokens
        assert llm.pid != first


def test_restarts_back_off(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_DELAY", 0.01)
    path = shutil.copy(tiny_path("llama"), tmp_path / "m.gguf")
    with lb.IsolatedEngine(path) as llm:
        os.kill(llm.pid, KILL)
        until(lambda: not alive(llm.pid))
        path.unlink()
        for delay in (0.01, 0.02):
            with pytest.raises(lb.ModelLoadError, match="does not exist"):
                llm.generate([1]).result()
            assert llm._dispatcher.supervisor._delay == delay
        shutil.copy(tiny_path("llama"), path)
        assert llm.generate([1], max_tokens=1).result().tokens


def test_errors_at_the_start_keep_their_class(tiny):
    with pytest.raises(TypeError, match="n_cxt"):
        lb.IsolatedEngine(tiny.path, n_cxt=1)
    with pytest.raises(lb.InvalidInputError, match="source"):
        lb.IsolatedEngine(tiny)


@pytest.mark.parametrize(
    "custom",
    [
        "print('Welcome')",
        "import os; os.write(1, bytes(range(256)) * 999)",
        "import io, sys; print(end='Hi'); sys.stdin = sys.stdout = sys.stderr = io.StringIO()",
    ],
    ids=["prints", "writes bytes", "replaces the streams"],
)
def test_the_child_starts_whatever_a_site_s_customization_does(tmp_path, monkeypatch, custom):
    (tmp_path / "sitecustomize.py").write_text(custom)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with lb.IsolatedEngine(tiny_path("llama")) as llm:
        assert llm.generate([1], max_tokens=1).result().tokens


@pytest.mark.posix
def test_the_child_starts_without_a_working_directory(tmp_path):
    code = """
        engine_class = lb.IsolatedEngine
        os.rmdir(os.getcwd())
        sys.path.append(None)
        print(len(engine_class(sys.argv[1]).generate([1], max_tokens=1).result().tokens))
    """
    assert run_python(code, tiny_path("llama"), cwd=tmp_path) == "1"


@pytest.mark.posix
def test_the_child_dies_with_its_parent_though_a_fork_holds_the_pipe():
    code = """
        llm = lb.IsolatedEngine(sys.argv[1])
        if fork := os.fork():
            print(llm.pid, fork, flush=True)
        time.sleep(60)
    """
    with subprocess.Popen(
        python_command(code, tiny_path("llama")), stdout=subprocess.PIPE
    ) as parent:
        child, fork = map(int, parent.stdout.readline().split())
        parent.kill()
        try:
            until(lambda: not alive(child))
        finally:
            os.kill(fork, KILL)


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_message_is_an_error_and_nothing_worse(data):
    frame = bytearray(
        wire.frame(
            1,
            [lb.Chunk("a", tokens=(1,), logprobs=(lb.Logprob(1, b"a", 0.0),))],
            lb.ClosedError("x"),
        )
    )
    frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(32, 126))
    try:
        assert isinstance(wire.read(io.BytesIO(frame)), list | None)
    except lb.Error as error:
        assert "message" in str(error)


@pytest.fixture
def workers():
    with rpc_workers(2) as started:
        yield started


def test_two_rpc_workers_give_the_same_tokens(quick, workers):
    code = """
        with lb.Model(sys.argv[1], device="cpu", rpc=sys.argv[2:]) as model:
            stream = model.context(n_ctx=256, threads=1).stream("The capital of France is", max_tokens=8)
            print(sorted(set(model.layer_devices)), *stream, sep="")
    """
    local = "".join(quick.context(n_ctx=256).stream("The capital of France is", max_tokens=8))
    assert run_python(code, quick.path, *workers) == f"['rpc:0', 'rpc:1']{local}".strip()


@pytest.mark.posix
def test_a_lost_rpc_worker_is_an_exception(quick, workers):
    with lb.IsolatedEngine(
        quick.path, device="cpu", rpc=list(workers), n_ctx=1024, threads=1
    ) as llm:
        generation = llm.generate("Once", ignore_eos=True)
        next(generation)
        next(iter(workers.values())).kill()
        with pytest.raises(lb.WorkerCrashedError, match=r"(?s)SIGABRT.*RPC"):
            generation.result()
        with pytest.raises(lb.BackendError, match="No RPC worker answers"):
            llm.generate("Once").result()
