"""The installed wheel inside the programs that people run it in: `make test-slow`."""

import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

from llamabind.capi import _loader
from tests.chat.test_tools import QWEN
from tests.platforms.installed import Installed
from tests.support import ROOT, UPSTREAM, free_port, until
from tests.test_examples import recipe
from tests.test_install import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ONE_TOKEN = {"model": "m", "prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pack = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT]
    run(*pack, LLAMABIND_LIB_DIR=str(_loader.folder()))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory, wheel):
    installed = Installed(tmp_path_factory.mktemp("hosts"), f"{wheel}[server]")
    installed.install(
        "nbclient", "ipykernel", "gunicorn", "gevent", "uvicorn-worker", "langchain-openai"
    )
    return installed


@contextmanager
def service(installed, program, *arguments, port):
    """Yields its URL once it is ready. SIGTERM must then end it, with no traceback."""
    url = f"http://127.0.0.1:{port}"
    command = [installed.folder / "bin" / program, *map(str, arguments)]

    def ready():
        assert process.poll() is None, process.stderr.read()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/readyz").is_success

    with subprocess.Popen(
        command, cwd=installed.folder, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            until(ready)
            yield url
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=30)[1]


def test_a_notebook(installed, quick):
    load = f"import llamabind as lb\nllm = lb.Engine({str(quick.path)!r}, n_ctx=2048)"
    ask = "llm.generate('The capital of France is', temperature=0, max_tokens=1)"
    cells = [
        load,
        f"print({ask}.result().text)",  # blocking, inside the kernel's running loop
        f"print((await {ask}).text)",
        f"async for chunk in {ask}: print(chunk.text)",
        load,  # running a cell again drops the first engine
        "import os, signal, threading\n"
        "threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()\n"
        "llm.generate('Once', ignore_eos=True).result()",
        f"print({ask}.result().text, llm.stats().active)",
        f"with lb.IsolatedEngine(llm.model.path) as llm: print({ask}.result().text)",
    ]
    code = """
        import json, nbclient, nbformat.v4 as v4
        book = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in json.loads(sys.argv[1])])
        nbclient.execute(book, allow_errors=True)
        print(json.dumps(["".join(o.get("text") or o.ename for o in c.outputs).strip() for c in book.cells]))
    """
    outputs = json.loads(installed.run(code, json.dumps(cells)))
    assert outputs == ["", "Paris", "Paris", "Paris", "", "KeyboardInterrupt", "Paris 0", "Paris"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_multiprocessing_pool(installed, quick, method):
    code = """
        import multiprocessing, sys
        import llamabind as lb

        model = lb.Model(sys.argv[1])

        def start():
            global llm
            llm = lb.Engine(model, n_ctx=256, threads=1)

        def answer(prompt):
            return llm.generate(prompt, temperature=0, max_tokens=1).result()

        if __name__ == "__main__":
            start()
            answer("The parent has used it too")
            with multiprocessing.get_context(sys.argv[2]).Pool(2, start) as pool:
                prompts = [f"The capital of {country} is" for country in ("France", "Japan")]
                print(*(result.text.strip() for result in pool.map(answer, prompts)))
                try:
                    pool.apply(answer, ("word " * 300,))
                except lb.ContextOverflowError:
                    print("refused")
    """
    (script := installed.folder / "pool.py").write_text(textwrap.dedent(code))
    assert installed.call(installed.python, script, quick.path, method) == "Paris Tokyo\nrefused"


def test_the_pyinstaller_recipe(wheel, quick, tmp_path):
    """The recipe is followed by a use of each thing that is imported lazily."""
    more = '''
        def weather(city: Literal["Paris"]):
            """The weather in a city."""
            return {"degrees": 21}

        with lb.Engine(sys.argv[1], threads=1, n_ctx=1024) as llm:
            schema = {"$defs": {"a": {"type": "string", "pattern": "^ok$"}}, "$ref": "#/$defs/a"}
            print(list(llm.chat("Hi", schema=schema).partials())[-1])
            print(*(result.text for result in llm.map(["Hi"], regex="yes", progress=True)))
            calls = llm.chat("Hi", tools=[weather], tool_choice="weather").result().tool_calls
            print(lb.run_tools(calls, [weather])[0]["content"])
        from llamabind.testing import scripted_engine
        with scripted_engine(["scripted"], threads=1) as llm:
            print(llm.chat("Hi").result().text)
        with lb.Embedder("sentence-transformers/all-MiniLM-L6-v2", threads=1) as embedder:
            print(embedder.embed(["Hi"]).shape)
    '''
    tools = Installed(tmp_path, wheel, "pyinstaller")
    (tmp_path / "extract.py").write_text(recipe("extract.py") + textwrap.dedent(more))
    tools.call(tmp_path / "bin/pyinstaller", "extract.py")
    mood, *rest = tools.call(tmp_path / "dist/extract/extract", quick.path, "I love it.").split(
        "\n"
    )
    assert mood in ("positive", "negative")
    assert rest == ["ok", "yes", '{"degrees": 21}', "scripted", "(1, 384)"]


def test_gunicorn_with_preload(installed, quick):
    models = {"m": {"source": str(quick.path), "threads": 1, "n_ctx": 256, "preload": True}}
    (installed.folder / "myservice.py").write_text(
        f"from llamabind.server import create_app\napp = create_app({models!r})\n"
    )
    options = ["--preload", "--workers", 2, "--worker-class", "uvicorn_worker.UvicornWorker"]
    options += ["--bind", f"127.0.0.1:{(port := free_port())}", "myservice:app"]
    with service(installed, "gunicorn", *options, port=port) as url, ThreadPoolExecutor(8) as pool:
        answers = pool.map(
            lambda body: httpx.post(f"{url}/v1/completions", json=body, timeout=60).json(),
            [ONE_TOKEN] * 16,
        )
        assert [answer["choices"][0]["text"] for answer in answers] == [" Paris"] * 16


def test_langchain(installed, quick):
    code = '''
        from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
        from pydantic import BaseModel

        class Person(BaseModel):
            name: str
            age: int

        def weather(city: str):
            """The weather in a city."""

        server = {"base_url": sys.argv[1] + "/v1", "api_key": "none"}
        question = "What is the capital of France?"
        for responses in (False, True):
            chat = ChatOpenAI(model="m", temperature=0, max_tokens=60, use_responses_api=responses, **server)
            assert "Paris" in chat.invoke(question).text
            assert "Paris" in "".join(chunk.text for chunk in chat.stream(question))
            assert chat.with_structured_output(Person).invoke("Ada is 34 years old.").age == 34
            called = chat.bind_tools([weather], tool_choice="weather").invoke("Weather in Paris?")
            assert called.tool_calls[0]["name"] == "weather"
            told = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": "Sunny"}
            assert chat.bind_tools([weather], tool_choice="none").invoke(["Weather in Paris?", called, told]).text
        plain = OpenAI(model="m", temperature=0, max_tokens=1, **server)
        assert plain.batch([f"The capital of {c} is" for c in ("France", "Japan")]) == [" Paris", " Tokyo"]
        embeddings = OpenAIEmbeddings(model="e", check_embedding_ctx_length=False, **server)
        print(*map(len, embeddings.embed_documents(["One", "Two"])))
    '''
    options = [f"m={quick.path}", "e=sentence-transformers/all-MiniLM-L6-v2"]
    options += ["--chat-template", UPSTREAM / "models/templates" / f"{QWEN}.jinja"]
    with service(
        installed, "llamabind", "serve", *options, "--port", (port := free_port()), port=port
    ) as url:
        assert installed.run(code, url) == "384 384"


GEVENT_SERVICE = """
import functools, threading
import llamabind as lb

lock, load = threading.Lock(), functools.cache(lambda: lb.{kind}({path!r}, threads=1, n_ctx=1024))

def tell(tokens):
    with lock:
        llm = load()
    return llm.generate("The capital of France is", temperature=0, max_tokens=tokens, ignore_eos=True)

def app(environ, respond):
    respond("200 OK", [])
    if environ["PATH_INFO"] != "/readyz":
        for text in tell(int(environ["PATH_INFO"][1:])).text_stream:
            yield text.encode()
"""


@pytest.mark.parametrize("kind", ["Engine", "IsolatedEngine"])
@pytest.mark.parametrize("flags", [[], ["--preload"]])
def test_gunicorn_s_gevent_worker_answers_during_a_stream(installed, quick, kind, flags):
    (installed.folder / "green.py").write_text(
        GEVENT_SERVICE.format(kind=kind, path=str(quick.path))
    )
    options = [*flags, "--worker-class", "gevent", "--bind", f"127.0.0.1:{(port := free_port())}"]
    with (
        service(installed, "gunicorn", *options, "green:app", port=port) as url,
        httpx.stream("GET", f"{url}/900", timeout=60) as long,
        ThreadPoolExecutor(1) as pool,
    ):
        pieces = long.iter_text()
        assert next(pieces).startswith(" Paris")
        rest = pool.submit(list, pieces)
        assert httpx.get(f"{url}/1", timeout=60).text == " Paris"
        assert not rest.done()
        assert rest.result()
