"""The files in a `cache_dir`, which docs/formats.md describes. Every method does blocking I/O.

There is no index and no lock between processes. A file appears atomically and never changes,
but another process may delete it at any moment.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamabind import checks
from llamabind.backend import statefile
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.engine.cache.prefix_cache import Scope
from llamabind.engine.cache.saved import MAX_SEQUENCES, SavedContent, SavedSequence
from llamabind.errors import InvalidInputError
from llamabind.files.storage import SCRATCH_NAME, make_private_folder

VERSION = 1
DEFAULT_LIMIT = 16 << 30
_NAME = re.compile(r"v\d+-[0-9a-f]{16}-[0-9a-f]{16}\.prefix")
_ABANDONED = 600  # seconds after which a temporary file is assumed to be from a killed process


@dataclass(eq=False)
class PrefixFile(SavedSequence):
    """A sequence on disk."""

    name: str = ""


class PrefixFolder:
    """One model's view of the folder. The limit is on the files of all models together."""

    def __init__(self, path: Path, limit: int, weights: Weights, settings: Settings) -> None:
        self.path, self.limit = path, limit
        self._weights, self._format = weights, settings.cache_format()
        # Metadata such as the RoPE base changes the KV cache, even when the tensors are the same.
        architecture = weights.metadata.get("general.architecture")
        shape = {k: v for k, v in weights.metadata.items() if k.startswith(f"{architecture}.")}
        identity = [weights.fingerprint, statefile.engine(self._format), shape]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode())
        self._name_prefix = f"v{VERSION}-{digest.hexdigest()[:16]}-"
        self._mismatched: set[str] = set()  # files from other weights with our fingerprint
        try:
            make_private_folder(path)
            if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError("it cannot be read and written")
        except OSError as error:
            raise InvalidInputError(
                f"cache_dir {path} cannot be used: {error}. Give a folder that you may write to."
            ) from error

    def _list(self, pattern: re.Pattern[str]) -> dict[str, os.stat_result]:
        """List only this user's regular files, because llama.cpp trusts the bytes that it is given."""
        found = {}
        with contextlib.suppress(OSError):
            for name in filter(pattern.fullmatch, os.listdir(self.path)):
                with contextlib.suppress(OSError):
                    facts = os.lstat(self.path / name)
                    is_own = not hasattr(os, "geteuid") or facts.st_uid == os.geteuid()
                    if is_own and stat.S_ISREG(facts.st_mode):
                        found[name] = facts
        return found

    def scan(self, known: dict[str, PrefixFile]) -> dict[str, PrefixFile]:
        """This model's files, by name. Only those that are not `known` are opened."""
        files = {}
        for name, facts in self._list(_NAME).items():
            if name in known:
                files[name] = known[name]
            elif name.startswith(self._name_prefix) and name not in self._mismatched:
                try:
                    header = statefile.peek(self.path / name)
                    if statefile.belongs_to(self._weights, self.path / name, header):
                        files[name] = _describe(header, name, facts.st_size)
                    else:
                        self._mismatched.add(name)
                except (ValueError, TypeError, LookupError):
                    self.remove(name)
                except OSError:  # the error may be temporary, so keep the file
                    continue
        return files

    def read(self, file: PrefixFile) -> SavedContent:
        """Raises `InvalidInputError` if the file is missing, damaged or different from the scan."""
        path = self.path / file.name
        state = statefile.read(path, self._weights, self._format, "prefix")
        found = _describe(state.header, file.name, file.size)
        same = (found.tokens, found.scope, found.checkpoints)
        if not state.current or same != (file.tokens, file.scope, file.checkpoints):
            raise InvalidInputError(f"{path} does not match its name or its earlier header.")
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by modification time
        return SavedContent(
            state.blobs[0], dict(zip(file.checkpoints, state.blobs[1:], strict=True))
        )

    def write(self, saved: SavedSequence) -> None:
        assert saved.content
        make_private_folder(self.path)  # someone may have deleted it
        self.trim(saved.size)
        if (shortage := 2 * saved.size - shutil.disk_usage(self.path).free) > 0:
            held = sum(facts.st_size for facts in self._list(_NAME).values())
            if shortage > held:
                raise OSError("the disk is nearly full")
            self.trim(self.limit - held + shortage)
        header = {
            "kind": "prefix",
            "sequences": [saved.tokens],
            "scope": saved.scope.to_json(),
            "checkpoints": saved.checkpoints,
        }
        blobs = [saved.content.state, *(saved.content.checkpoints[at] for at in saved.checkpoints)]
        getters = [functools.partial(blobs.__getitem__, i) for i in range(len(blobs))]
        path = self.path / f"{self._name_prefix}{secrets.token_hex(8)}.prefix"
        statefile.write(path, self._weights, self._format, header, getters)
        self.trim()  # another process may have written meanwhile

    def trim(self, incoming: int = 0) -> None:
        """Remove the least recently used files, until `incoming` more bytes fit."""
        for name, facts in self._list(SCRATCH_NAME).items():
            if time.time() - facts.st_mtime > _ABANDONED:
                self.remove(name)
        files = sorted(self._list(_NAME).items(), key=lambda item: -item[1].st_mtime_ns)
        size = incoming + sum(facts.st_size for _, facts in files)
        while files and (size > self.limit or len(files) > MAX_SEQUENCES):
            name, facts = files.pop()
            self.remove(name)
            size -= facts.st_size

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / name).unlink()


def _describe(header: dict[str, Any], name: str, size: int) -> PrefixFile:
    [tokens] = header["sequences"]
    if type(tokens) is not list or not all(type(token) is int for token in tokens):
        raise TypeError("A sequence is a list of integers.")
    places = [checks.integer("A checkpoint", at, 1, len(tokens)) for at in header["checkpoints"]]
    return PrefixFile(tokens, Scope.from_json(header["scope"]), places, size, name=name)
