"""What llama.cpp gets of an image."""

import io

import numpy as np
import pytest
from PIL import Image, ImageSequence, TiffImagePlugin

import llamabind as lb
from llamabind.chat.prompt import attachments

PICTURE = np.full((2, 3, 3), 255, np.uint8)
PICTURE[0, 0] = 0
UPRIGHT = Image.fromarray(PICTURE)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(UPRIGHT.rotate(90, expand=True), "PNG", exif=exif)


def pixels(attachment):
    return np.asarray(Image.open(io.BytesIO(attachments.prepared(attachment))))


FORMS = {
    "PIL": lambda: UPRIGHT,
    "array": lambda: PICTURE,
    "floats": lambda: PICTURE / 255,
    "half floats": lambda: (PICTURE / 255).astype(np.float16),
    "WebP": lambda: saved(UPRIGHT, "WEBP", lossless=True).getvalue(),
    "EXIF": rotated,
    "transparent": lambda: saved(
        Image.fromarray(np.dstack([0 * PICTURE, 255 - PICTURE[..., 0]])), "PNG"
    ),
    "palette": lambda: saved(UPRIGHT.convert("P"), "GIF"),
    "CMYK": lambda: saved(UPRIGHT.convert("CMYK"), "TIFF"),
    "16 bits": lambda: saved(Image.fromarray(PICTURE[..., 0].astype(np.uint16) * 257), "PNG"),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form):
    attachment = attachments.read("It", {"type": "image", "image": FORMS[form]()}, 0)
    assert np.array_equal(pixels(attachment), PICTURE)


def test_a_url_holds_only_a_web_format():
    with pytest.raises(lb.InvalidInputError, match="not PNG, JPEG"):
        pixels(attachments.Attachment(0, False, saved(UPRIGHT, "TIFF").getvalue(), web_only=True))


def test_an_empty_array_is_refused_as_such():
    with pytest.raises(lb.InvalidInputError, match="no pixels"):
        pixels(attachments.read("It", {"type": "image", "image": PICTURE[:0]}, 0))


def two_frames(kind, second=None):
    second = second or Image.new("RGB", UPRIGHT.size, "red")
    return saved(UPRIGHT, kind, save_all=True, append_images=[second])


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
@pytest.mark.parametrize("given", [lambda file: file, Image.open], ids=["file", "PIL"])
def test_no_page_or_frame_is_dropped(kind, given):
    with pytest.raises(lb.InvalidInputError, match="several pages or frames"):
        pixels(attachments.read("It", {"type": "image", "image": given(two_frames(kind))}, 0))


def test_pages_can_be_sent_one_by_one():
    pages = [page.copy() for page in ImageSequence.Iterator(Image.open(two_frames("TIFF")))]
    sent = [pixels(attachments.read("It", {"type": "image", "image": page}, 0)) for page in pages]
    assert [each[0, 0].tolist() for each in sent] == [[0, 0, 0], [255, 0, 0]]


def test_a_cameras_extra_view_and_a_thumbnail_are_not_pages():
    with_thumbnail = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(with_thumbnail) as writer:
        for each, tags in [(UPRIGHT, {}), (Image.new("RGB", (1, 1)), {254: 1})]:
            each.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
    for file in (two_frames("MPO"), with_thumbnail):
        assert Image.open(file).n_frames == 2
        attachment = attachments.read("It", {"type": "image", "image": file}, 0)
        assert pixels(attachment).shape == PICTURE.shape
