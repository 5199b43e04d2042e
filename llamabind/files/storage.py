"""The location of llamabind's cache, and atomic file writes."""

import functools
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCRATCH_NAME = re.compile(r"\.llamabind-[0-9a-f]{16}\.tmp")


_clean_ups: list[Callable[[], object]] = []


def cache_root() -> Path:
    """Our cache folder. It is under the Hugging Face home, unless `LLAMABIND_CACHE` is set."""
    env = os.environ.get
    home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = env("LLAMABIND_CACHE") or Path(home, "assets", "llamabind")
    return Path(root).expanduser().absolute()


def cache_path(kind: str, label: str, *key: object) -> Path:
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    return cache_root() / kind / digest / label


@contextmanager
def if_abandoned(clean_up: Callable[[], object]) -> Iterator[None]:
    _clean_ups.append(clean_up)
    try:
        yield
    finally:
        _clean_ups.remove(clean_up)


def abandon() -> None:
    """Clean up every thread's unfinished work, before the process exits without unwinding."""
    for clean_up in reversed(list(_clean_ups)):
        clean_up()


def remove(path: Path) -> None:
    """Delete a file or a folder, and ignore any errors."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    scratch = path.with_name(f".llamabind-{secrets.token_hex(8)}.tmp")
    try:
        with if_abandoned(functools.partial(remove, scratch)):
            yield scratch
    finally:
        remove(scratch)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary path to write. It replaces `path` only if the block succeeds.

    A file that is replaced keeps its permissions, as far as `mode` allows them.
    """
    path = Path(os.path.realpath(path))  # write through a symlink
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a regular file")
    with scratch_beside(path) as scratch:
        scratch.touch(path.stat().st_mode & mode | 0o600 if path.exists() else mode)
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)


def make_private_folder(path: Path) -> None:
    """Only this user may enter the folders that are created. Those that exist stay as they are."""
    for folder in [*reversed(path.parents), path]:
        if not folder.is_dir():
            folder.mkdir(0o700, exist_ok=True)


def stamp(path: Path) -> list[int]:
    """The `stat` fields that change when a file is written or replaced. Raises `OSError`."""
    facts = path.stat()
    return [facts.st_dev, facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
