"""Turns a model's name into local GGUF files, by finding, downloading or converting them."""
