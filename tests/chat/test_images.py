import base64
import io
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
from PIL import Image, ImageDraw

import llamabind as lb
from llamabind.chat.prompt import rendering as prompt
from llamabind.files.source import locate
from llamabind.tokens import position
from tests.support import (
    PLAIN_TEMPLATE,
    picture,
    random_projector,
    rewrite_gguf,
    skip_unless_served,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What colour is the square?"


def square(rgb, claimed=64):
    """A BMP of a square on white."""
    pixels = np.full((64, 64, 3), 255, np.uint8)
    pixels[12:52, 12:52] = rgb[::-1]
    return (
        struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + pixels.size, 54, 40, claimed, claimed, 1, 24)
        + pixels.tobytes()
    )


def asking(part, text=QUESTION):
    return [{"role": "user", "content": [part, {"type": "text", "text": text}]}]


def image(data):
    return {"type": "image", "image": data}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """With one tile for an image in place of sixteen, to be quick."""
    skip_unless_served(SMOLVLM)
    folder = tmp_path_factory.mktemp("vlm")
    path = lb.convert(SMOLVLM, folder / "m.gguf")
    (folder / "mmproj-m.gguf").rename(folder / "full.gguf")
    rewrite_gguf(
        folder / "full.gguf", folder / "mmproj-m.gguf", {"clip.vision.preproc_image_size": 512}
    )
    with lb.Engine(path, n_ctx=2048) as llm:
        yield llm


def test_naming_colours_and_encoding_each_image_once(seeing, tmp_path):
    def ask(part, text=QUESTION):
        return seeing.chat(asking(part, text), temperature=0, max_tokens=12).result()

    red, path = square((255, 0, 0)), tmp_path / "blue.bmp"
    path.write_bytes(square((0, 0, 255)))
    assert "red" in ask(image(red)).text.lower()
    blue = ask(image(path))
    assert "blue" in blue.text.lower()
    assert blue.usage.cached_tokens < 10

    seeing.save_cache(tmp_path / "cache")
    url = "data:image/bmp;base64," + base64.b64encode(red).decode()
    with lb.Engine(seeing.model, n_ctx=2048) as later:
        later.load_cache(tmp_path / "cache")
        for llm in (seeing, later):
            messages = asking({"type": "image_url", "image_url": {"url": url}}, "Name the colour.")
            again = llm.chat(messages, choices=[" Red", " Blue"], temperature=0).result()
            assert again.text == " Red"
            assert again.usage.prompt_tokens - again.usage.cached_tokens < 12


def test_a_word_is_read_from_a_turned_photo_and_from_a_transparent_drawing(seeing):
    drawing = Image.new("RGBA", (400, 200))
    ImageDraw.Draw(drawing).text((40, 50), "HARBOUR", fill="black", font_size=70)
    photo, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 3  # upside down
    on_white = Image.alpha_composite(Image.new("RGBA", drawing.size, "white"), drawing)
    on_white.convert("RGB").rotate(180).save(photo, "JPEG", exif=exif)
    for each in (drawing, photo.getvalue()):
        messages = asking(image(each), "What word is written?")
        assert (
            "harbour" in seeing.chat(messages, temperature=0, max_tokens=16).result().text.lower()
        )


def test_the_projector_is_found_by_name_and_loads_on_first_use():
    skip_unless_served(SMOLVLM)
    with lb.Engine(SMOLVLM, n_ctx=2048) as llm:
        assert llm.chat("Hi", max_tokens=1).result().tokens
        assert not llm.model._weights.projector.loaded
        assert (
            sum(token < 0 for token in llm.chat_tokens(asking(image(square((0, 0, 0)))))) == 17 * 64
        )


def test_a_projector_that_cannot_scale_says_so(seeing):
    messages = asking(image(square((0, 0, 0))))
    with lb.Engine(seeing.model, n_ctx=256, max_image_tokens=128) as llm:
        assert llm.chat_tokens(messages)
    with (
        lb.Engine(seeing.model, n_ctx=256, max_image_tokens=127) as llm,
        pytest.raises(lb.InvalidInputError, match=r"cannot scale .*=127: it takes 128 tokens"),
    ):
        llm.chat(messages).result()


@pytest.mark.parametrize(
    ("size", "limit"), [((640, 480), 768), ((600, 600), 576), ((2000, 100), 192)]
)
def test_an_image_in_tiles_is_scaled_until_it_fits(seeing, size, limit):
    full = seeing.model.path.with_name("full.gguf")
    with lb.Engine(seeing.model.path, projector=full, n_ctx=1024, max_image_tokens=limit) as llm:
        tokens = llm.chat_tokens(asking(image(Image.new("RGB", size, "red"))))
    assert limit // 2 < sum(token < 0 for token in tokens) <= limit


def test_only_a_new_quantized_conversion_gets_a_quantized_projector():
    skip_unless_served(SMOLVLM)
    found = locate(f"{SMOLVLM}:Q8_0")
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader(found.projector(False)).tensors}
    assert kinds == {"F32", "Q8_0"}
    marker = found.path(False).with_name("projector-Q8_0")
    marker.unlink()  # as an earlier release left it
    try:
        assert found.projector(False) == locate(SMOLVLM).projector(False)
    finally:
        marker.touch()


def test_bad_images(seeing):
    for part, problem in [
        (image(b"plain text"), "not in a format that Pillow reads"),
        (image(square((0, 0, 0), claimed=10_000)), "10000 by 10000 pixels"),
        ({"type": "audio", "audio": b"RIFF"}, "takes no audio"),
    ]:
        with pytest.raises(lb.InvalidInputError, match=problem):
            seeing.chat(asking(part)).result()


def test_nothing_is_fetched_opened_or_dropped(llm):
    for part, problem in [
        ({"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}, "never fetches"),
        ({"type": "image_url", "image_url": {"url": Path(__file__).as_uri()}}, "never fetches"),
        ({"type": "image_url", "image_url": "data:image/png;base64,@@@@"}, "base64"),
        (image(__file__), "pathlib.Path"),
        (image(bytes(33 << 20)), "32 MiB"),
        (image(square((0, 0, 0))), "no projector"),
    ]:
        with pytest.raises(lb.InvalidInputError, match=problem):
            llm.chat(asking(part)).result()


def test_cells_that_take_no_position():
    assert [position([5, -2, -2, -3, -3, 6], i) for i in (1, 5, 6)] == [1, 3, 4]


def test_a_screenshot_is_scaled_to_what_one_pass_holds(tiny, tmp_path):
    pixels = bytes(1920 * 1080 * 3)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 1920, 1080, 1, 24)
    projector = random_projector(tmp_path / "p.gguf", tiny.metadata["llama.embedding_length"])
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    longer = rewrite_gguf(tiny.path, tmp_path / "m.gguf", {"llama.context_length": 2048})
    with lb.Model(longer, projector=projector) as model:
        for n_ubatch, threads, fewest in [(None, 1, 400), (256, 2, 200), (2048, 1, 880)]:
            with lb.Engine(
                model, n_ctx=2048, n_ubatch=n_ubatch, threads=threads, chat_template=template
            ) as llm:
                usage = llm.chat(asking(image(header + pixels)), max_tokens=1).result().usage
            assert fewest < usage.prompt_tokens < (n_ubatch or 512) + 40
        assert set(model._weights.projector.loaded) == {(1, 512), (2, 256), (1, None)}


def test_no_image_is_decoded_after_the_overflow(tiny, tmp_path, monkeypatch):
    decoded, prepared = [], prompt.prepared
    monkeypatch.setattr(prompt, "prepared", lambda each: decoded.append(each) or prepared(each))
    projector = random_projector(tmp_path / "p.gguf", tiny.metadata["llama.embedding_length"])
    options = {"projector": projector, "chat_template": PLAIN_TEMPLATE, "n_ctx": 256}
    with lb.Engine(tiny.path, **options) as llm, pytest.raises(lb.ContextOverflowError):
        llm.chat([{"role": "user", "content": [picture(i) for i in range(16)]}]).result()
    assert 1 <= len(decoded) <= 8
