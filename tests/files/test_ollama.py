import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from fastapi.testclient import TestClient

import llamabind as lb
from llamabind.cli import main
from llamabind.server import create_app
from tests import ollama_store
from tests.support import picture, random_projector, rewrite_gguf, tiny_path

TINY = tiny_path("llama")
PROMPT = [5, 6, 7]
GO = "{{ .System }} {{ .Prompt }}"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def contents(store):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in store.rglob("*")}


def named(folder, name):
    return rewrite_gguf(TINY, folder / f"{name}.gguf", {"general.name": name})


def name_of(source):
    return lb.inspect(source).metadata["general.name"]


def test_names(store, tmp_path):
    places = ["tiny/latest", "tiny/1B-q4", "hf.co/Acme/Tiny-GGUF/Q8_0", "ollama.com/me/tiny/latest"]
    for index, place in enumerate(places):
        ollama_store.add(store, place, model=named(tmp_path, str(index)))
    expected = {"tiny": "0", "library/tiny:latest": "0", "registry.ollama.ai/library/tiny": "0"}
    expected |= {"TINY:1b-Q4": "1", "hf.co/acme/tiny-gguf:q8_0": "2", "me/tiny": "3"}
    assert {name: name_of(f"ollama://{name}") for name in expected} == expected
    with pytest.raises(lb.ModelLoadError, match="ollama pull tiny:2b"):
        lb.Model("ollama://tiny:2b")
    with pytest.raises(lb.InvalidInputError, match="revision"):
        lb.Model("ollama://tiny", revision="main")


def test_the_default_store(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    ollama_store.add(tmp_path / ".ollama/models", "tiny/latest", model=TINY)
    assert lb.inspect("ollama://tiny").path.parent == tmp_path / ".ollama/models/blobs"


@pytest.mark.posix
def test_the_newer_layout_comes_first_and_its_standard_gguf_is_chosen(store, tmp_path):
    ollama_store.add(store, "tiny/latest", model=named(tmp_path, "old"))
    fork, standard = ({"model": named(tmp_path, name)} for name in ("fork", "standard"))
    ollama_store.add_list(store, "tiny/latest", mlx={"tensor": "x"}, ggml=fork, llamacpp=standard)
    assert name_of("ollama://tiny") == "standard"
    ollama_store.add_list(store, "tiny/mlx", mlx={"tensor": "x"})
    with pytest.raises(lb.ModelLoadError, match="Ollama's own engine"):
        lb.Model("ollama://tiny:mlx")


@pytest.mark.parametrize("name", ["", "../a", "a/../b", "a:..", "/a", "a/b/c/d", "a\\b", "a:b\n"])
def test_a_name_stays_in_the_store(store, name):
    with pytest.raises(lb.InvalidInputError, match="not an Ollama name"):
        lb.Model(f"ollama://{name}")


def test_a_layer_over_the_limit_is_refused(store):
    ollama_store.add(store, "tiny/latest", model=TINY, system="a" * (2**24 + 1))
    with pytest.raises(lb.ModelLoadError, match="limit of 16 MiB"):
        lb.inspect("ollama://tiny")


def test_damaged_manifests(store, tmp_path):
    path = ollama_store.add(store, "tiny/latest", model=TINY, params="{")
    whole, outside = path.read_text(), named(tmp_path, "outside")
    digests = ["../../outside.gguf", outside.as_posix(), "sha256:" + "0" * 64]
    model = json.loads(whole)["layers"][0]
    texts = [json.dumps({"layers": [model | {"digest": digest}]}) for digest in digests]
    for text in [*texts, whole, whole[:50], "[]", "{}", '{"layers": [1]}', "[" * 100_000]:
        path.write_text(text)
        with pytest.raises(lb.ModelLoadError, match=r"damaged or incomplete.*ollama pull tiny"):
            lb.Model("ollama://tiny")


@pytest.mark.parametrize("kind", [lb.Engine, lb.IsolatedEngine])
def test_parameters_are_the_defaults(store, kind):
    sampling = {
        "temperature": 1.7,
        "top_k": 9,
        "repeat_penalty": 1.5,
        "repeat_last_n": 4,
        "seed": 3,
    }
    ollama_store.add(
        store, "tiny/latest", model=TINY, params=sampling | {"num_predict": 12, "num_ctx": 2048}
    )
    before = contents(store)
    with kind("ollama://tiny", threads=1) as llm, lb.Engine(TINY, threads=1) as plain:
        for own in ({}, {"temperature": 0, "max_tokens": 5}, {"seed": 4}):
            result = llm.generate(PROMPT, **own).result()
            expected = plain.generate(PROMPT, **sampling | {"max_tokens": 12} | own).result()
            assert (result.tokens, result.seed) == (expected.tokens, expected.seed)
    assert contents(store) == before


def test_stop_strings_system_prompt_and_messages(store, quick):
    examples = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    question = [{"role": "user", "content": "Who are you?"}]
    pirate, poet = ([{"role": "system", "content": text}] for text in ("A pirate.", "A poet."))
    with lb.Engine(quick, threads=1) as plain:

        def expected(system, **options):
            return plain.chat(system + examples + question, temperature=0, max_tokens=8, **options)

        whole = expected(pirate).result().text
        params = {"stop": [whole[3:6]], "temperature": 0, "num_predict": 8, "seed": -1}
        layers = {"system": "A pirate.", "messages": examples, "params": params, "template": GO}
        ollama_store.add(store, "smol/latest", model=quick.path, **layers)
        with lb.Engine("ollama://smol", threads=1) as llm:
            assert llm.chat(question).result().text == whole[: whole.index(whole[3:6])]
            for own, system in (([], pirate), (poet, poet)):
                ours = llm.chat(own + question, stop=[], logprobs=0).result()
                theirs = expected(system, logprobs=0).result()
                assert ours.usage.prompt_tokens == theirs.usage.prompt_tokens
                assert ours.tokens == theirs.tokens
                assert ours.logprobs[0].logprob == pytest.approx(theirs.logprobs[0].logprob, 1e-3)


def test_the_projector(store, shallow, tmp_path):
    projector = random_projector(tmp_path / "p.gguf", 576)
    ollama_store.add(store, "eyes/latest", model=shallow.path, projector=projector)
    answers = []
    for source, options in (("ollama://eyes", {}), (shallow.path, {"projector": projector})):
        with lb.Engine(source, threads=1, max_image_tokens=16, **options) as llm:
            chat = [{"role": "user", "content": [picture()]}]
            answers.append(llm.chat(chat, temperature=0, max_tokens=3).result().tokens)
    assert answers[0] == answers[1]


def test_a_split_model_and_an_embedder(store, tmp_path):
    rewrite_gguf(TINY, tmp_path / "m.gguf", split_max_tensors=20)
    shards = [("model", path) for path in sorted(tmp_path.glob("m-*.gguf"))]
    ollama_store.add(store, "split/latest", *shards)
    assert len(shards) > 1
    assert lb.estimate("ollama://split") == lb.estimate(TINY)
    with lb.Model("ollama://split") as model:
        assert model.n_vocab
    minilm = lb.inspect("sentence-transformers/all-MiniLM-L6-v2").path
    ollama_store.add(store, "embed/latest", model=minilm, params={"num_ctx": 256})
    with lb.Embedder("ollama://embed", threads=1) as ours, lb.Embedder(minilm, threads=1) as plain:
        assert np.array_equal(ours.embed("a"), plain.embed("a"))


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        ({"adapter": "x"}, "the adapter layer.*adapters="),
        ({"steering": "x"}, "the steering layer"),
        ({"params": {"warmth": 1}}, "the parameter warmth"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(store, layers, said):
    ollama_store.add(store, "tiny/latest", model=TINY, **layers)
    with pytest.raises(lb.ModelLoadError, match=said):
        lb.Model("ollama://tiny")


@pytest.mark.parametrize(
    "change",
    [
        {"metadata": {"general.architecture": "gptoss"}},
        {"metadata": {"llama.rope.local.freq_base": 1e4}},
        {"tensors": {"v.post_layernorm.weight": np.ones(8, np.float32)}},
    ],
)
def test_files_for_the_fork(store, tmp_path, change):
    ollama_store.add(store, "fork/latest", model=rewrite_gguf(TINY, tmp_path / "m.gguf", **change))
    assert lb.inspect("ollama://fork").tensors
    for function in (lb.Model, lb.estimate):
        with pytest.raises(lb.ModelLoadError, match=r"fork of llama\.cpp\. Use a standard GGUF"):
            function("ollama://fork")


def test_a_model_with_only_a_go_template(store, shallow, tmp_path):
    path = rewrite_gguf(shallow.path, tmp_path / "m.gguf", {"tokenizer.chat_template": None})
    ollama_store.add(store, "go/latest", model=path, template=GO)
    with lb.Engine("ollama://go", threads=1) as llm:
        with pytest.raises(lb.InvalidInputError, match=r"Go templates.*chat_template="):
            llm.chat("Hi").result()
        assert llm.generate("Hi", max_tokens=1).result().tokens


def test_the_commands_and_the_server(store, shallow, tmp_path):
    ollama_store.add(store, "smol/1b", model=shallow.path, params={"num_predict": 2, "top_k": 1})
    source = "ollama://smol:1b"
    with lb.Engine(shallow, threads=1) as plain:
        text = plain.generate("Hi", max_tokens=2, temperature=0).result().text

    def run(*arguments):
        return CliRunner().invoke(main, arguments).output

    assert re.search(r"architecture +llama.*memory, cpu", run("inspect", source), re.S)
    assert run("complete", source, "Hi", "--threads", "1").startswith(text + "\n")
    assert "would lose" in run("convert", source, str(tmp_path / "q.gguf"), "-q", "Q4_0")
    with TestClient(create_app({"m": {"source": source, "threads": 1, "n_ctx": 256}})) as http:
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
        answer = http.post("http://localhost/v1/chat/completions", json=body).json()
        assert answer["usage"]["completion_tokens"] == 2
