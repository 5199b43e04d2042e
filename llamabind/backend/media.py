"""Images and audio as parts of a prompt.

Each block of embeddings stands in the token list as copies of a negative number made from its
content's hash, so the prefix cache needs to know nothing about it. With M-RoPE a block takes fewer
positions than cells; the cells that take none are the odd numbers.
"""

import hashlib
from typing import Any, NamedTuple

from llamabind.backend.projector import Encoder
from llamabind.capi._library import ffi, lib
from llamabind.errors import InvalidInputError
from llamabind.runtime import native

MAX_PIXELS = 50_000_000
MAX_SECONDS = 1800


class Block(NamedTuple):
    """Embeddings that are evaluated whole."""

    length: int
    projector: Any
    raw: Any
    owner: Any  # keeps `raw` alive


def expand(encoder: Encoder, data: bytes, audio: bool, blocks: dict[int, Block]) -> list[int]:
    """The tokens of an image or a sound. Its blocks go into `blocks`, under their first token."""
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
    size, limit = sum(token < 0 for token in tokens), encoder.max_image_tokens
    if limit and not audio and size > limit:
        raise InvalidInputError(
            f"This model's projector cannot scale the image to max_image_tokens={limit}: it takes "
            f"{size} tokens. Raise max_image_tokens, or leave it out."
        )
    return tokens
