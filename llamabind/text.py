"""Assembling streamed text. Pure logic: nothing here knows a model."""

import codecs


def utf8_decoder() -> codecs.IncrementalDecoder:
    """A decoder that holds back a character until the token with its last byte arrives."""
    return codecs.getincrementaldecoder("utf-8")(errors="replace")
