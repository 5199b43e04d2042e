"""What we assume of llama.cpp's source, and what we say when a file needs a newer one."""

import json
import struct

import pytest

import llamabind as lb
from llamabind.chat.reply import call_grammars
from tests.support import (
    PLAIN_TEMPLATE,
    ROOT,
    UPSTREAM,
    picture,
    random_projector,
    rewrite_gguf,
    template,
)

WAY_OUT = "LLAMABIND_LLAMA_CPP"


@pytest.mark.checkout
def test_each_assumption_s_text_is_still_in_upstream():
    entries = json.loads((ROOT / "cmake/assumptions.json").read_text())
    assert [
        e for e in entries if e["text"] not in (UPSTREAM / e["upstream"]).read_text("utf-8")
    ] == []
    assert [e for e in entries if not (ROOT / e["ours"]).exists()] == []
    redirects = {f"native/redirect/{file.name}" for file in (ROOT / "native/redirect").iterdir()}
    # jinja.h only includes count_turns.h.
    assert redirects - {entry["ours"] for entry in entries} == {"native/redirect/jinja.h"}


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("Qwen-Qwen3-0.6B", "_with_whole_numbers"),
        ("Qwen-Qwen3-0.6B", "_object_of"),
        ("Qwen3-Coder", "_tags_in_any_order"),
        ("google-gemma-4-31B-it", "_object_of"),
    ],
)
def test_the_rules_that_we_patch_are_still_recognized(shallow, monkeypatch, name, function):
    """A rule that is not recognized stays as it is, with no error."""

    def move(x: float, y: float):
        """Move."""

    patch, changes = getattr(call_grammars, function), []

    def noting(*arguments):
        changes.append((patched := patch(*arguments)) not in arguments)
        return patched

    monkeypatch.setattr(call_grammars, function, noting)
    with lb.Engine(shallow, n_ctx=1024, chat_template=template(name)) as llm:
        llm.chat_tokens("Go.", tools=[move])
    assert any(changes)


def test_an_unknown_architecture_names_the_way_out(tiny, tmp_path):
    path = rewrite_gguf(tiny.path, tmp_path / "m.gguf", {"general.architecture": "alpaca9"})
    with pytest.raises(lb.ModelLoadError, match=f"unknown architecture, 'alpaca9'.*{WAY_OUT}"):
        lb.Model(path)


def test_an_unknown_tensor_type_does(tiny, tmp_path):
    data = bytearray(tiny.path.read_bytes())
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    struct.pack_into("<I", data, at, 222)
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(lb.ModelLoadError, match=f"unknown tensor type, 222.*{WAY_OUT}"):
        lb.Model(tmp_path / "m.gguf")


def test_an_unknown_projector_does(tiny, tmp_path):
    known = random_projector(tmp_path / "known.gguf", tiny.metadata["llama.embedding_length"])
    path = rewrite_gguf(known, tmp_path / "p.gguf", {"clip.vision.projector_type": "lens9"})
    with (
        lb.Engine(tiny.path, projector=path, chat_template=PLAIN_TEMPLATE) as llm,
        pytest.raises(lb.ModelLoadError, match=f"unknown projector type, lens9.*{WAY_OUT}"),
    ):
        llm.chat([{"role": "user", "content": [picture()]}]).result()
