"""Images and audio as parts of a prompt.

A block of embeddings appears in the token list as copies of a negative number derived from its content's
hash, so the prefix cache needs no special case for it. With M-RoPE, a block takes fewer positions than
KV cache cells, and the cells that take no position get an odd number.
"""

import hashlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from llamabind.backend.projector import MediaEncoder
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.runtime import native

MAX_PIXELS = 50_000_000
MAX_SECONDS = 1800
_SMALLEST_SIDE = 224  # pixels; no projector's tile is smaller


class Block(NamedTuple):
    """The embeddings of one mtmd chunk of an image or of audio, which are evaluated together."""

    length: int
    projector: Any
    raw: Any
    owner: Any  # keeps `raw` alive


_Expanded = tuple[list[int], dict[int, Block]]


def expand(encoder: MediaEncoder, data: bytes, audio: bool, blocks: dict[int, Block]) -> list[int]:
    """Tokenize an image or audio. Its blocks are added to `blocks`, keyed by their first token."""
    tokens, own = _tokenize(encoder, data, audio)
    limit = encoder.max_image_tokens
    if limit and not audio and _size(own) > limit:
        tokens, own = _scale_down(encoder, data, own, limit)
    blocks.update(own)
    return tokens


def _size(blocks: dict[int, Block]) -> int:
    return sum(block.length for block in blocks.values())


def _scale_down(
    encoder: MediaEncoder, data: bytes, blocks: dict[int, Block], limit: int
) -> _Expanded:
    """Shrink an image that is still over the token limit after mtmd's own scaling."""
    fewest, tile = _size(blocks), min(block.length for block in blocks.values())
    if len(blocks) > 1 and limit >= 2 * tile and encoder.with_limit:
        # mtmd counts the tiles against its limit, but not the overview that it adds to them.
        encoder = encoder.with_limit(limit - tile)
    for smaller in _ever_smaller(data):
        tokens, blocks = _tokenize(encoder, smaller, False)
        if _size(blocks) <= limit:
            return tokens, blocks
        fewest = min(fewest, _size(blocks))
    raise InvalidInputError(
        f"This model's projector cannot scale the image to max_image_tokens={limit}: it takes "
        f"{fewest} tokens at its smallest. Raise max_image_tokens, or leave it out."
    )


def _ever_smaller(data: bytes) -> Iterator[bytes]:
    """The bitmap, then smaller copies, then squarer ones, since a long strip takes a row of tiles."""
    from PIL import Image, ImageOps

    def bitmap(image: Image.Image) -> bytes:
        file = io.BytesIO()
        image.save(file, "BMP")
        return file.getvalue()

    yield data
    image: Image.Image = Image.open(io.BytesIO(data), formats=("BMP",))
    small = image
    while max(small.size) > _SMALLEST_SIDE:
        small = small.resize((small.width * 2 // 3 or 1, small.height * 2 // 3 or 1))
        yield bitmap(small)
    image.thumbnail((1024, 1024))
    for ratio in (4, 2, 1):
        if (side := max(image.size) // ratio) > min(image.size):
            size = max(image.width, side), max(image.height, side)
            yield bitmap(ImageOps.pad(image, size, color="white"))


def _tokenize(encoder: MediaEncoder, data: bytes, audio: bool) -> _Expanded:
    blocks: dict[int, Block] = {}
    raw = encoder.raw
    chunks = lib.lb_media_chunks(raw, data, len(data), audio, MAX_PIXELS, MAX_SECONDS)
    if not chunks:
        raise InvalidInputError(
            f"The {'audio' if audio else 'image'} cannot be used: {native.reason()}."
        )
    chunks = ffi.gc(chunks, lib.mtmd_input_chunks_free)
    digest, tokens = hashlib.sha256(encoder.fingerprint.encode() + data), []
    for index in range(lib.mtmd_input_chunks_size(chunks)):
        chunk = lib.mtmd_input_chunks_get(chunks, index)
        length = lib.mtmd_input_chunk_get_n_tokens(chunk)
        if lib.mtmd_input_chunk_get_type(chunk) == lib.MTMD_INPUT_CHUNK_TYPE_TEXT:
            ids = lib.mtmd_input_chunk_get_tokens_text(chunk, ffi.new("size_t *"))
            tokens += [ids[i] for i in range(length)]
            continue
        digest.update(b"next")
        token = -2 - 2 * int.from_bytes(digest.digest()[:16], "little")
        positions = min(length, lib.mtmd_input_chunk_get_n_pos(chunk))
        blocks[token] = Block(length, raw, chunk, chunks)
        tokens += [token] * positions + [token - 1] * (length - positions)
    return tokens, blocks
