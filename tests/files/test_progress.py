import json
import shutil
import threading

import pytest

import llamabind as lb
from llamabind.runtime import lifetime
from tests import checkpoints, hub
from tests.support import run_python, tiny_path

TINY = tiny_path("llama")


@pytest.fixture
def server(tmp_path):
    checkpoints.make(tmp_path / "acme" / "raw", shards=2)
    (tmp_path / "acme" / "tiny").mkdir()
    shutil.copy(TINY, tmp_path / "acme" / "tiny" / "tiny-Q8_0.gguf")
    with hub.serve(tmp_path) as server:
        yield server


@pytest.mark.parametrize("kind", ["Model", "IsolatedEngine"])
def test_each_stage_is_reported_on_the_calling_thread(server, kind):
    code = """
        import json
        def note(p):
            assert isinstance(p, lb.Progress) and threading.current_thread() is threading.main_thread()
            print(json.dumps([p.stage, p.done, p.total]))
        getattr(lb, sys.argv[1])("acme/raw:Q4_0", progress=note).close()
    """
    reports = [json.loads(line) for line in run_python(code, kind, env=server.env).splitlines()]
    assert list(dict.fromkeys(stage for stage, _, _ in reports)) == ["download", "convert", "load"]
    ends = {}
    for stage in ("download", "convert", "load"):
        done, totals = zip(*[report[1:] for report in reports if report[0] == stage], strict=True)
        assert list(done) == sorted(done)
        assert done[0] < done[-1] == totals[-1]
        ends[stage] = done[-1]
    assert ends["download"] == sum(
        p.stat().st_size for p in server.root.glob("home/**/snapshots/*/*")
    )


@pytest.mark.parametrize("kind", ["Model", "IsolatedEngine"])
def test_an_exception_cancels_each_stage(server, kind):
    """The errors are of the types that the converter and the hub's client catch."""
    code = """
        from pathlib import Path
        root = Path(sys.argv[2])
        cases = [
            ("acme/tiny", "download", 0, OSError("no")),
            ("acme/raw:Q4_0", "download", 1, ValueError("no")),
            ("acme/raw:Q4_0", "convert", 1, OSError("no")),
            ("acme/raw:Q4_0", "convert", 1000, lb.ModelLoadError("no")),
        ]
        for source, stage, least, error in cases:
            def cancel(p):
                if p.stage == stage and p.done >= least:
                    raise error
            try:
                getattr(lb, sys.argv[1])(source, progress=cancel)
            except Exception as raised:
                assert raised is error, raised
                left = [p.name for p in [*root.glob("cache/**/*"), *root.glob("home/**/*")]]
                print([name for name in left if name.endswith((".gguf", ".tmp", ".incomplete"))])
        print(lb.inspect("acme/raw:Q4_0").quantization)
    """
    assert run_python(code, kind, server.root, env=server.env).split() == [*["[]"] * 4, "Q4_0"]


@pytest.mark.parametrize("kind", [lb.Model, lb.Engine, lb.Embedder, lb.Reranker, lb.Classifier])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_cancelled_load_leaves_no_model(kind, at_the_end):
    path, error = TINY, lb.ModelLoadError("no")
    before = set(lifetime._roots)

    def cancel(progress):
        if progress.done == progress.total or not at_the_end:
            raise error

    with pytest.raises(lb.ModelLoadError) as raised:
        kind(path, progress=cancel)
    assert (raised.value, error.args) == (error, ("no",))
    assert set(lifetime._roots) <= before


def test_the_quantizer_stops_and_reports(tmp_path):
    from llamabind.capi._library import ffi
    from llamabind.files import conversion

    checkpoints.make(tmp_path / "raw")
    source, target = (
        lb.convert(tmp_path / "raw", tmp_path / "f.gguf"),
        tmp_path / "q",
    )
    params = ffi.new(
        "llama_model_quantize_params *", conversion.lib.llama_model_quantize_default_params()
    )
    paths, done = (bytes(source), bytes(target)), ffi.new("float *")
    for stop in (1, 0):
        status = conversion.lib.lb_quantize(*paths, params, ffi.new("int32_t *", stop), done)
        assert (status != 0, done[0] > 0.5) == (bool(stop), not stop)
    target.write_text("kept")
    with pytest.raises(ZeroDivisionError):
        lb.convert(source, target, quantize="Q8_0", progress=lambda p: 1 / (p.total - p.done))
    assert target.read_text() == "kept"


def test_cancelled_work_has_ended_before_the_caller_goes_on():
    from llamabind.files.progress import watch

    begun, stopped, ended = threading.Event(), threading.Event(), []

    def work():
        begun.set()
        ended.append(stopped.wait(30))

    with pytest.raises(ZeroDivisionError):
        watch(work, lambda: begun.is_set() and 1 / 0, stopped.set)
    assert ended == [True]


def test_what_is_no_progress_function(tiny):
    async def later(progress): ...

    for wrong in (later, "yes", 1):
        with pytest.raises(lb.InvalidInputError, match="progress"):
            lb.Model(TINY, progress=wrong)
    with (
        lb.Engine(tiny, threads=1) as llm,
        pytest.raises(lb.InvalidInputError, match="only for load"),
    ):
        list(llm.map([[1]], progress=print))


@pytest.mark.parametrize("streams", ["None", "closed"])
def test_without_standard_streams(server, streams):
    code = """
        import io, logging
        real, closed = sys.stdout, io.StringIO()
        closed.close()
        sys.stdin = sys.stdout = None
        sys.stderr = eval(sys.argv[1])
        for progress in (True, None):
            with lb.IsolatedEngine("acme/tiny", progress=progress, threads=1) as llm:
                results = list(llm.map(["Hi"], max_tokens=1, progress=progress, return_errors=True))
        lb.Model("acme/raw:Q4_0", progress=True).close()
        from llamabind.cli import main
        main(["inspect", "acme/tiny"], standalone_mode=False)
        sys.stderr = None
        print(len(results), file=real, flush=True)
    """
    assert run_python(code, streams, env=server.env) == "1"


def test_a_stalled_xet_download_is_cancelled(server):
    pytest.importorskip("hf_xet")
    server.has_stalled_xet = True
    code = """
        reports = iter(range(10))
        try:
            lb.Model("acme/tiny", progress=lambda p: 1 / (9 - next(reports)))
        except ZeroDivisionError:
            print("cancelled")
    """
    env = server.env | {"HF_HUB_DISABLE_XET": "0"}
    assert run_python(code, env=env, timeout=30) == "cancelled"
    assert any("/reconstruction" in path for _, path in server.requests)
    assert not [*server.root.glob("home/**/*.gguf"), *server.root.glob("home/**/*.incomplete")]


def test_a_served_source_reports_its_download(server):
    code = """
        from llamabind.server import http_client
        stages = {}
        spec = {"source": "acme/tiny", "threads": 1, "progress": lambda p: stages.setdefault(p.stage)}
        with http_client({"m": spec}) as http:
            http.post("/api/generate", json={"model": "m"})
        print(*stages)
    """
    assert run_python(code, env=server.env).split() == ["download", "load"]


def test_an_object_with_an_async_call_is_refused():
    class Reporter:
        async def __call__(self, progress):
            pass

    with pytest.raises(lb.InvalidInputError, match="not async"):
        lb.Model("missing.gguf", progress=Reporter())
