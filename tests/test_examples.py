"""The examples and the manual's code run as they are written."""

import ast
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest

import llamabind as lb
from benchmarks import chart
from tests import ollama_store
from tests.chat.test_images import SMOLVLM, square
from tests.chat.test_tools import QWEN
from tests.support import (
    ROOT,
    SMOL,
    UPSTREAM,
    free_port,
    serving,
    skip_unless_served,
    tiny_path,
    until,
    worker_of,
    write_adapter,
)

RELEASE = "66c1e73"
EXAMPLES = ROOT / "examples"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A program may be followed by its real output. Where that varies, as between CPUs, a comment comes
# next with what every run must print, and "..." there stands for any text.
PROGRAM = re.compile(
    r"```python\n(.*?)```(?:\n\n```text\n(.*?)```(?:\n<!-- varies:\s(.*?)-->)?)?", re.S
)
BLOCKS = {
    f"{page.stem}-{i}": found
    for page in PAGES
    for i, found in enumerate(PROGRAM.findall(page.read_text("utf-8")))
}


def recipe(name):
    """The program with this title in the manual. It needs a process of its own, so it is not in BLOCKS."""
    titled = rf'```python title="{re.escape(name)}"\n(.*?)```'
    [code] = [code for page in PAGES for code in re.findall(titled, page.read_text("utf-8"), re.S)]
    return code


def example(name, *args, stdin=""):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name, *args], input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", BLOCKS)
def test_the_manual_s_code(name, capsys, tmp_path, monkeypatch):
    code, shown, varying = BLOCKS[name]
    printed = run_program(code, capsys, tmp_path, monkeypatch)
    if varying:
        assert_matches(shown, varying)
        assert_matches(printed, varying)
    elif shown:
        assert printed == shown.strip()


def released_programs():
    """The programs of the last release's manual. Without git's history there are none."""

    def git(*arguments):
        return subprocess.check_output(["git", "-C", ROOT, *arguments], encoding="utf-8")

    try:
        pages = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    except (OSError, subprocess.CalledProcessError):
        return []
    return [
        pytest.param(*found[:2], id=f"{Path(page).stem}-{i}")
        for page in pages
        if page.endswith(".md")
        for i, found in enumerate(PROGRAM.findall(git("show", f"{RELEASE}:{page}")))
    ]


@pytest.mark.slow
@pytest.mark.checkout
@pytest.mark.parametrize(("code", "expected"), released_programs())
def test_the_released_manual_s_code(code, expected, capsys, tmp_path, monkeypatch):
    assert_matches(run_program(code, capsys, tmp_path, monkeypatch), expected or "...")


def assert_matches(printed, expected):
    pattern = ".*".join(map(re.escape, expected.strip().split("...")))
    assert re.fullmatch(pattern, printed.strip(), re.S), printed


def run_program(code, capsys, tmp_path, monkeypatch):
    if SMOLVLM in code:
        skip_unless_served(SMOLVLM)
    monkeypatch.chdir(tmp_path)
    if "ollama://smollm2" in code:
        ollama_store.add(tmp_path, "smollm2/135m", model=lb.inspect(f"{SMOL}:Q8_0").path)
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pair = [np.full(shape, 0.01, np.float32) for shape in [(4, 576), (1536, 4)]]
    write_adapter(tmp_path / "adapter.gguf", "llama", {"blk.0.ffn_up.weight": pair})
    exec(code, {"__name__": "__main__"})
    printed = capsys.readouterr().out.strip()
    assert bool(printed) == ("print(" in code)
    return printed


def alone(prompt):
    with lb.Engine(tiny_path("llama"), threads=1) as llm:
        return llm.generate(prompt, temperature=0, max_tokens=20).result().text


@pytest.mark.posix
@pytest.mark.parametrize("kind", ["Engine", "IsolatedEngine"])
def test_the_gevent_recipe(kind, tmp_path):
    code = recipe("greenlets.py").replace(
        "lb.Engine(sys.argv[1]", f"lb.{kind}(sys.argv[1], threads=1"
    )
    (script := tmp_path / "greenlets.py").write_text(code)
    lines = [line.split(": ", 1) for line in example(script, tiny_path("llama")).splitlines()]
    for prompt in ("Once", "Today"):
        pieces = [ast.literal_eval(text) for whose, text in lines if whose == prompt]
        assert len(pieces) > 1 and "".join(pieces) == alone(prompt)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_the_process_pool_recipe(method, tmp_path):
    choice = f"import multiprocessing\nmultiprocessing.set_start_method({method!r}, force=True)\n"
    (script := tmp_path / "pool.py").write_text(choice + recipe("pool.py"))
    answers = example(script, tiny_path("llama")).splitlines()
    assert answers == [repr(alone(prompt)) for prompt in ("Once", "Today")]


def test_the_manual_s_links():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 20
    # Beside an installed wheel, the package's own files are not in this tree.
    roots = [ROOT, Path(lb.__file__).parents[1]]
    targets = [os.path.relpath(page.parent / link, ROOT) for page, link in links]
    assert [name for name in targets if not any((root / name).exists() for root in roots)] == []


def test_scripts():
    assert "Tokyo" in example("script.py")
    assert "Paris" in example("chat_loop.py", stdin="What is the capital of France?\n")
    assert "age=34" in example("extract.py")
    assert re.findall("English|French|German", example("classify.py")) == ["French", "German"]
    call, answer = example(
        "tool_loop.py", f"{SMOL}:Q8_0", UPSTREAM / "models/templates" / f"{QWEN}.jinja"
    ).split("\n", 1)
    assert (call, "21" in answer) == ("weather({'city': 'Paris'})", True)


def test_searching_a_folder(tmp_path):
    (tmp_path / "ferry.txt").write_text("The ferry to the island takes forty minutes.")
    (tmp_path / "bread.txt").write_text("The bakery opens at six.")
    answer = example("search_folder.py", tmp_path, "How long is the boat trip?")
    assert answer.strip().endswith("ferry.txt")


@pytest.mark.slow
def test_asking_about_an_image(tmp_path):
    skip_unless_served(SMOLVLM)
    (tmp_path / "red.bmp").write_bytes(square((255, 0, 0)))
    first, second = (
        example(
            "ask_image.py", tmp_path / "red.bmp", "What colour is the square?", "What shape is it?"
        )
        .strip()
        .split("cache)\n")
    )
    assert "red" in first.lower()
    assert int(re.search(r"\((\d+) tokens", second)[1]) > 1000


def test_the_service_frees_the_slot_of_a_client_that_leaves():
    with serving(runpy.run_path(str(EXAMPLES / "fastapi_service.py"))["app"]) as url:
        with httpx.stream(
            "GET", f"{url}/ask", params={"question": "Tell a long story."}, timeout=60
        ) as response:
            assert next(response.iter_text())
        until(lambda: httpx.get(f"{url}/stats").json()["active"] == 0)
        assert httpx.get(f"{url}/stats").json()["completion_tokens"] < 50


def test_the_service_notices_an_early_disconnect_and_ends_a_late_timeout(monkeypatch):
    app = runpy.run_path(str(EXAMPLES / "fastapi_service.py"))["app"]
    with serving(app) as url:
        runner, allowed = worker_of(app.state.llm).runner, threading.Semaphore(0)
        step = runner.step
        monkeypatch.setattr(
            runner, "step", lambda spans: allowed.acquire(timeout=30) and step(spans)
        )
        with pytest.raises(httpx.TimeoutException):
            httpx.get(f"{url}/ask", params={"question": "Hi"}, timeout=0.5)
        until(lambda: httpx.get(f"{url}/stats").json()["active"] == 0, patience=10)
        allowed.release(4)
        cut = httpx.get(f"{url}/ask", params={"question": "Tell a long story.", "seconds": 3})
        assert cut.text.endswith("[The answer was cut short: DeadlineError]")
        allowed.release(100)


@pytest.mark.slow
def test_ray_data():
    assert "Tokyo" in example("ray_data.py")


@pytest.mark.slow
def test_ray_serve():
    code = f"""
import httpx, ray, sys
from ray import serve
from ray_serve import app
ray.init(include_dashboard=False)
serve.start(http_options={{"host": "127.0.0.1", "port": {(port := free_port())}}})
serve.run(app)
body = {{"model": "smol", "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}}
for stream in (False, True):
    print(httpx.post("http://127.0.0.1:{port}/v1/completions", json=body | {{"stream": stream}}, timeout=120).text)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=EXAMPLES, capture_output=True, text=True
    )
    assert done.stdout.count('" Paris"') == 2, done.stderr[-3000:]


def test_the_readme_s_chart_shows_the_recorded_results():
    assert chart.CHART.read_text() == chart.draw(json.loads(chart.RESULTS.read_text()))
