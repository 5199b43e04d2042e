"""Decodes images with Pillow, applies their EXIF rotation, and puts transparent ones on white."""

import io
import itertools
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from llamabind.backend.media import MAX_PIXELS
from llamabind.errors import InvalidInputError

WEB_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_NEED_EXTERNAL_RENDERER = ("EPS", "WMF")  # Pillow would hand these to Ghostscript, or to Windows
# The extra frames of these formats are a camera's other views or the image's layers, not pages.
_SINGLE_IMAGE_FORMATS = ("MPO", "PSD")
_MAX_THUMBNAILS = 32


def decode(data: bytes, web_only: bool) -> bytes:
    """Convert an image file to BMP, so that llama.cpp needs only its simplest decoder."""
    Image.init()
    formats = WEB_FORMATS if web_only else [f for f in Image.ID if f not in _NEED_EXTERNAL_RENDERER]
    try:
        with Image.open(io.BytesIO(data), formats=tuple(formats)) as image:
            return _bitmap(image)
    except InvalidInputError:
        raise
    except UnidentifiedImageError:
        kinds = "PNG, JPEG, WebP, GIF or BMP" if web_only else "in a format that Pillow reads"
        raise _unusable(f"it is not {kinds}. Convert it") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _unusable(f"it is over the limit of {MAX_PIXELS} pixels. Scale it down") from None
    except Exception as error:  # a decoder may raise anything
        raise _unusable(f"it is damaged ({error})") from None


def encode(value: object) -> bytes | None:
    """Convert a PIL image or an array to BMP. Return None for any other type."""
    if not isinstance(value, Image.Image) and not hasattr(value, "__array__"):
        return None
    try:
        return _bitmap(value if isinstance(value, Image.Image) else _from_array(np.asarray(value)))
    except InvalidInputError:
        raise
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise _unusable(str(error)) from None


def _unusable(why: str) -> InvalidInputError:
    return InvalidInputError(f"The image cannot be used: {why}.")


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise _unusable("it has no pixels")
    if width * height > MAX_PIXELS:
        raise _unusable(
            f"it has {width} by {height} pixels, and the limit is {MAX_PIXELS}. Scale it down"
        )


def _from_array(array: Any) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] > 4):
        raise _unusable(
            f"an array must have the shape (height, width, up to 4 channels), not {array.shape}"
        )
    _check_size(array.shape[1], array.shape[0])
    return Image.fromarray(_eight_bits(array))


def _eight_bits(array: Any) -> Any:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biuf" or not 0 <= array.min() <= float(array.max()) <= 65535:
        raise _unusable("its values must be from 0 to 1, from 0 to 255, or from 0 to 65,535")
    if array.dtype.kind in "bf" and array.max() <= 1:
        white = 1
    else:
        white = (
            65535 if (array.dtype.kind, array.itemsize) == ("u", 2) or array.max() > 255 else 255
        )
    return np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)


def _has_more_frames(image: Image.Image) -> bool:
    """Whether pages or frames would be lost. If the caller has moved to a later frame, they chose that one."""
    if (
        image.format in _SINGLE_IMAGE_FORMATS
        or image.tell()
        or not getattr(image, "is_animated", False)
    ):
        return False
    if image.format != "TIFF":
        return True
    frames: Any = itertools.islice(ImageSequence.Iterator(image), 1, _MAX_THUMBNAILS + 2)
    try:
        # Bits 0 and 2 of the tag NewSubfileType mark a thumbnail and a mask.
        is_page = [not frame.tag_v2.get(254, 0) & 0b101 for frame in frames]
    finally:
        image.seek(0)
    return any(is_page) or len(is_page) > _MAX_THUMBNAILS


def _bitmap(image: Image.Image) -> bytes:
    _check_size(*image.size)  # from its header, before it is decoded
    if _has_more_frames(image):
        raise _unusable(
            "it has several pages or frames, and the model would see only the first. Send each as "
            "an image of its own, such as frame.copy() for each frame of PIL's ImageSequence.Iterator"
        )
    image.load()
    try:
        image = ImageOps.exif_transpose(image) or image
    except Exception:  # the pixels are usable even if the EXIF data is corrupt
        image = image.copy()
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    file = io.BytesIO()
    image.convert("RGB").save(file, "BMP")
    return file.getvalue()
