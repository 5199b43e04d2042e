"""Reads the image and audio parts of a message. It never fetches a URL, or opens a string as a path."""

import base64
import binascii
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from llamabind import checks
from llamabind.errors import InvalidInputError

MAX_BYTES = 32 << 20
MAX_COUNT = 64  # in a request
TYPES = ("image", "image_url", "input_image", "audio", "input_audio")


class Attachment(NamedTuple):
    """An image or audio clip in a message, not yet decoded."""

    offset: int  # in its message's text
    audio: bool
    data: bytes
    # Base64 input may come from an untrusted client, so only the common web formats are decoded.
    web_only: bool = False


def prepared(attachment: Attachment) -> bytes:
    """Return the data in the form that llama.cpp needs. Decoding an image is slow, so keep it off the caller's
    thread.
    """
    if attachment.audio:
        return attachment.data
    from llamabind.chat.prompt import images

    return images.decode(attachment.data, attachment.web_only)


def read(where: str, part: Mapping[str, Any], offset: int) -> Attachment:
    kind = "audio" if "audio" in part["type"] else "image"
    value = part.get(kind)
    if is_encoded := value is None:
        value = _decode(where, _base64_of(where, part))
    elif isinstance(value, os.PathLike):
        value = _load(where, value)
    elif hasattr(value, "read"):
        value = _read_file(where, value)
    if not isinstance(value, bytes | bytearray | memoryview):
        if kind != "image":
            raise checks.wrong_type(where, value, "bytes, a pathlib.Path or a binary file")
        from llamabind.chat.prompt import images  # slow to import

        if (pixels := images.encode(value)) is None:
            wanted = "bytes, a pathlib.Path, a binary file, a PIL image or an array"
            raise checks.wrong_type(where, value, wanted)
        return Attachment(offset, False, pixels)
    _check_size(where, memoryview(value).nbytes)
    return Attachment(offset, kind == "audio", bytes(value), is_encoded and kind == "image")


def _base64_of(where: str, part: Mapping[str, Any]) -> object:
    """Find the base64 data, which each provider stores under a different key."""
    holder = part.get("image_url") or part.get("input_audio") or part.get("source") or part
    holder = holder if isinstance(holder, Mapping) else {"url": holder}
    head, comma, text = str(holder.get("url")).partition(",")
    if comma and head.startswith("data:") and head.endswith(";base64"):
        return text
    if (data := holder.get("data", holder.get("base64"))) is None:
        raise InvalidInputError(
            f"{where} must be base64 or a base64 data: URL. "
            "llamabind never fetches a URL or a file id, so send the data itself."
        )
    return data


def _check_size(where: str, size: int) -> None:
    if not 0 < size <= MAX_BYTES:
        raise InvalidInputError(f"{where} is empty or over the limit of {MAX_BYTES >> 20} MiB.")


def _decode(where: str, text: object) -> bytes:
    if not isinstance(text, str):
        raise checks.wrong_type(where, text, "base64 text")
    _check_size(where, len(text) * 3 // 4 - 2)
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidInputError(f"{where} is not valid base64.") from None


def _read_file(where: str, file: Any) -> object:
    """Read a file, from its start if it is seekable, because a chat sends the same history on every turn."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        parts, size = [], 0
        while size <= MAX_BYTES and (part := file.read(MAX_BYTES + 1)):
            parts.append(part)
            size += len(part)
        return b"".join(parts)
    except (OSError, ValueError, TypeError) as error:
        raise InvalidInputError(
            f"{where} cannot be read: {error}. Give an open binary file."
        ) from None


def _load(where: str, given: os.PathLike[str]) -> bytes:
    path = checks.path(where, given)
    try:
        if not path.is_file():
            raise OSError("there is no such file")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"Could not read {path}: {error}.") from None
