"""Where llamabind keeps files, and writing them so that no reader sees half of one."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRATCH_NAME = re.compile(r"\.llamabind-[0-9a-f]{16}\.tmp")


def cache_path(kind: str, label: str, *key: object) -> Path:
    """A file of our cache, which lies beside the Hugging Face cache unless it is told otherwise."""
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = Path(env("LLAMABIND_CACHE") or Path(home, "assets", "llamabind")).expanduser()
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    return root.absolute() / kind / digest / label


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".llamabind-{secrets.token_hex(8)}.tmp")
    try:
        yield scratch
    finally:
        with suppress(OSError):
            scratch.unlink()


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a path to write; it takes the place of `path` only if the block succeeds."""
    path = Path(os.path.realpath(path))  # write through a symlink
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    with scratch_beside(path) as scratch:
        scratch.touch(path.stat().st_mode & 0o777 | 0o600 if path.exists() else mode)
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
