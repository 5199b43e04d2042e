"""A checkpoint's generation settings, as GGUF keys."""

from llamabind.files.converter import tokenizer
from llamabind.files.converter.checkpoint import Checkpoint


def changed_since(checkpoint: Checkpoint, version: int) -> bool:
    """Whether that version of the converter left out something of this language model."""
    if version > 1:
        return False
    has_more_endings = len(tokenizer.endings(checkpoint)) > 1
    return has_more_endings or tokenizer.composes(checkpoint.json("tokenizer.json"))
