"""How a name becomes local GGUF files."""
