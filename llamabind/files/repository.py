"""A set of model files: a local folder, or a repository on the Hugging Face hub.

A hub repository's listing is remembered, so a model that was fetched once opens with no request,
and without importing the hub's client.
"""

import functools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from llamabind.errors import ModelLoadError
from llamabind.files.progress import bar_class
from llamabind.files.storage import cache_path, replacing

_COMMIT = re.compile("[0-9a-f]{40}")
_PAUSES = (0.5, 1, 2)  # seconds before each further try of a busy hub


class Folder:
    """The files of a local folder, and of the folders directly within it."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path
        found = [*path.glob("*"), *path.glob("*/*")]
        self.files = sorted(p.relative_to(path).as_posix() for p in found if p.is_file())

    def fetch(self, file: str) -> Path:
        return self.path / file

    def version(self, files: list[str]) -> object:
        """A value that changes when any of these files does."""
        stats = {file: (self.path / file).stat() for file in files}
        return str(self.path.resolve()), [(f, s.st_size, s.st_mtime_ns) for f, s in stats.items()]


class HubRepository(Folder):
    """The files of a repository on the hub, each downloaded when it is asked for."""

    def __init__(self, name: str, revision: str | None, progress: bool | None) -> None:
        self.name, self._revision, self._progress = name, revision, progress
        self._remembered, self._is_new = True, False
        if not (self._recall(revision) or (revision == "main" and self._recall(None))):
            self._list()
        elif revision is not None and not _COMMIT.fullmatch(revision):
            self.refresh()  # a branch that is asked for by name may have moved

    def _record(self, revision: str | None) -> Path:
        settings = [os.environ.get(key) for key in ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")]
        return cache_path("listings", "listing.json", self.name, revision, settings)

    def _recall(self, revision: str | None) -> bool:
        try:
            record = json.loads(self._record(revision).read_text())
            self.path, self.files = Path(record["snapshot"]), list(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return False
        self._write_reference(replace=False)  # an earlier release wrote none
        return True

    def _remember(self) -> None:
        """Not before a file is here, so that a listing alone never hides what was downloaded."""
        self._is_new = False
        self._write_reference(replace=True)
        for revision in {self._revision, None if self._revision == "main" else self._revision}:
            with suppress(OSError):  # a read-only cache costs a request next time
                self._record(revision).parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._record(revision)) as scratch:
                    scratch.write_text(
                        json.dumps({"snapshot": str(self.path), "files": self.files})
                    )

    def _write_reference(self, replace: bool) -> None:
        """By this other programs find the files offline, and know that they are in use."""
        name = self._revision or "main"
        if _COMMIT.fullmatch(name) or ".." in name or os.path.isabs(name) or not self.path.is_dir():
            return
        reference = self.path.parents[1] / "refs" / name
        with suppress(OSError):
            if replace or not reference.exists():
                reference.parent.mkdir(parents=True, exist_ok=True)
                with replacing(reference) as scratch:
                    scratch.write_text(self.path.name)

    def fetch(self, file: str) -> Path:
        path = self.path / file
        if not path.exists():
            from huggingface_hub import hf_hub_download

            with self._explaining():
                bar = bar_class(self._progress)
                path = Path(
                    hf_hub_download(self.name, file, revision=self.path.name, tqdm_class=bar)
                )
        if self._is_new and file.endswith((".gguf", ".safetensors")):
            self._remember()
        return path

    def refresh(self) -> bool:
        """List the files again if the listing was an old one. Returns whether it was."""
        if not self._remembered:
            return False
        try:
            self._list(cached_will_do=False)
        except ModelLoadError:
            return False
        return True

    def version(self, files: list[str]) -> object:
        return self.name, self.path.name

    def _list(self, cached_will_do: bool = True) -> None:
        from huggingface_hub import constants

        self._remembered = False
        cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--")).absolute()
        try:
            with self._explaining():
                info = self._ask()
        except ModelLoadError:
            # Another tool may have downloaded the files, or the cache was copied here.
            cached = Folder(self._snapshot(cache))
            if not (cached_will_do and cached.files):
                raise
            self.path, self.files = cached.path, cached.files
            return
        self.path = cache / "snapshots" / str(info.sha)
        self.files = sorted(sibling.rfilename for sibling in info.siblings or ())
        self._is_new = True
        if any((self.path / file).exists() for file in self.files):
            self._remember()

    def _snapshot(self, cache: Path) -> Path:
        commit = self._revision or "main"
        with suppress(OSError):
            return cache / "snapshots" / (cache / "refs" / commit).read_text().strip()
        unnamed = list(cache.glob("snapshots/*")) if commit == "main" else []
        return max(unnamed, key=os.path.getmtime, default=cache / "snapshots" / commit)

    def _ask(self) -> Any:
        from huggingface_hub import HfApi, errors
        from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

        ask = functools.partial(HfApi().model_info, self.name, revision=self._revision, timeout=30)
        for pause in _PAUSES:
            try:
                return ask()
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in (429, 500, 502, 503, 504):
                    raise
                wished = error.response.headers.get("Retry-After", "")
                limit = parse_ratelimit_headers(error.response.headers)
                if limit and not limit.remaining:
                    wished = str(limit.reset_in_seconds)
                time.sleep(min(int(wished), 10) if wished.isdecimal() else pause)
        return ask()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from huggingface_hub import errors, is_offline_mode

        try:
            yield
        except Exception as error:
            if is_offline_mode():
                why = "it is not in the cache and the hub is set offline. Unset HF_HUB_OFFLINE"
            elif isinstance(error, errors.GatedRepoError):
                why = "it is gated. Accept its terms on the hub, then set HF_TOKEN"
            elif isinstance(error, errors.RevisionNotFoundError):
                why = f"it has no revision {self._revision!r}. Give a branch, a tag or a commit"
            elif isinstance(error, errors.RepositoryNotFoundError):
                why = "no such path or repository was found. Check the name, or set HF_TOKEN"
            else:
                why = f"{type(error).__name__}: {error}"
            raise ModelLoadError(f"Could not get {self.name}: {why}.") from error
