"""Texts survive tokenizing, and converted tokenizers agree with `tokenizers`."""

import json
import unicodedata

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import llamabind as lb
from tests import checkpoints
from tests.embed.test_embedder import MINILM
from tests.support import SMOL, UPSTREAM, vocab_path

# WordPiece and Unigram normalize what they read.
LOSSLESS = sorted(
    path.stem.removeprefix("ggml-vocab-")
    for path in UPSTREAM.glob("models/ggml-vocab-*.gguf")
    if "bert" not in path.name
)
# SentencePiece's space is U+2581. Some byte-level vocabularies lack control bytes, and those of the last planes.
CHARACTERS = st.characters(
    max_codepoint=0x1FFFF, exclude_categories=["Cc", "Cs"], exclude_characters="▁"
)
FRAGMENTS = (
    st.sampled_from([*" \n\t\r!=.,'/abs1", "    ", "<s>", "<0x41>", "<|endoftext|>"]) | CHARACTERS
)
SCRIPTS = [
    *("café Straße", "산 손 안녕하세요", "東京は晴れ、がんばる", "Привет, йод", "Καλημέρα ΟΔΟΣ"),
    *("مَرْحَبًا", "שָׁלוֹם", "हिन्दी भाषा", "தமிழ் மொழி", "ภาษาไทย น้ำ", "Tiếng Việt", "বাংলা 🙂"),
]
TEXTS = [unicodedata.normalize(form, text) for text in SCRIPTS for form in ("NFC", "NFD")]


@pytest.mark.parametrize("name", LOSSLESS)
def test_detokenize_undoes_tokenize(name):
    with lb.Model(vocab_path(name), vocab_only=True) as model:

        @settings(max_examples=100, derandomize=True, deadline=None)
        @given(st.lists(FRAGMENTS).map("".join))
        @example("a != b: run ./tool")
        def check(text):
            assert model.detokenize(model.tokenize(text, add_special=False)) == text

        check()


def test_a_detokenizer_keeps_spaces_and_whole_characters():
    with lb.Model(vocab_path("llama-spm"), vocab_only=True) as model:
        stream = model.detokenizer()
        pieces = map(stream.push, model.tokenize("one two 鱻", add_special=False))
        assert "".join(pieces) + stream.flush() == " one two 鱻"


@pytest.mark.parametrize("name", [MINILM, SMOL])
def test_a_converted_tokenizer_gives_the_reference_s_ids(name):
    from llamabind.files.repository import HubRepository

    tokenizers = pytest.importorskip("tokenizers")
    theirs = tokenizers.Tokenizer.from_file(
        str(HubRepository(name, None, False).fetch("tokenizer.json"))
    )
    theirs.no_padding()
    with lb.Model(name, vocab_only=True) as model:
        assert list(map(model.tokenize, TEXTS)) == [theirs.encode(text).ids for text in TEXTS]


def test_a_conversion_keeps_nfc_and_every_ending(tmp_path):
    checkpoints.make(tmp_path / "m")
    spec = json.loads((tmp_path / "m/tokenizer.json").read_text())
    (tmp_path / "m/tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "NFC"}}))
    (tmp_path / "m/generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    with lb.Model(lb.convert(tmp_path / "m", tmp_path / "m.gguf"), vocab_only=True) as model:
        assert model.tokenize("cafe\u0301") == model.tokenize("caf\u00e9")
        assert [model.is_eog(token) for token in range(4)] == [True, False, True, False]
