"""A set of model files: a local folder, or a repository on the Hugging Face hub.

A hub repository's listing is cached, so a model that was fetched once opens with no request,
and without importing the hub's client.
"""

import copy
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
from llamabind.files.download import download
from llamabind.files.file_selection import is_hidden
from llamabind.files.identity import file_digest
from llamabind.files.progress import ProgressOption
from llamabind.files.storage import cache_path, replacing

_COMMIT = re.compile("[0-9a-f]{40}")
_PAUSES = (0.5, 1, 2)  # seconds before each retry when the hub is busy
_WEIGHTS = (".gguf", ".safetensors")


class UnavailableError(ModelLoadError):
    """The hub or the disk failed. Nothing is known to be wrong with the model."""


class ModelFolder:
    """The files of a local folder, and of the folders directly within it."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path
        self.files = [file for file in files_in(path) if not is_hidden(file)]

    def fetch(self, file: str) -> Path:
        return self.path / file

    def version(self, files: list[str]) -> object:
        """A value that changes when the content of any of these files does."""
        try:
            digests = [(file, file_digest(self.path / file)) for file in files]
        except OSError as error:
            raise ModelLoadError(f"{self.name} cannot be read: {error}.") from error
        return str(self.path.resolve()), digests


def files_in(path: Path) -> list[str]:
    found = [*path.glob("*"), *path.glob("*/*")]
    return sorted(p.relative_to(path).as_posix() for p in found if p.is_file())


class HubRepository(ModelFolder):
    """The files of a repository on the hub, each downloaded when it is asked for.

    With no revision, it uses the commit that the hub cache's `refs/main` names. For a branch or a tag,
    or with `latest`, it asks the hub. With `latest`, a failed request is an error except in offline mode.
    """

    def __init__(
        self, name: str, revision: str | None, progress: ProgressOption, latest: bool = False
    ) -> None:
        self.name, self._revision, self._progress = name, revision or "main", progress
        self.is_partial = False  # whether `files` has only what was downloaded
        self._asked_for_latest = self._is_new = False
        self._downloaded = 0  # bytes
        is_remembered = self._recall()
        self._cache = self.path.parents[1] if is_remembered else self._cache_folder()
        commit, failure = self._cached_commit(), None
        is_known = is_remembered or (commit and self.at(commit).has_weights())
        if latest or not is_known or (revision and not _COMMIT.fullmatch(revision)):
            if not (failure := self._list_latest()):
                return
            if latest and not _is_offline():
                raise failure
        if is_remembered and commit in (None, self.path.name):
            return
        # Another program downloaded this commit, or the cache was copied here.
        if commit and not failure and not self._list(commit):
            return
        commit = commit or next(iter(self._commits() if self._revision == "main" else ()), None)
        cached = self.at(commit or self._revision)
        if failure and not cached.files and not is_remembered:
            raise failure
        self.path, self.files, self.is_partial = cached.path, cached.files, True

    def at(self, commit: str) -> "HubRepository":
        """A view of the files of `commit` that are in the cache."""
        other = copy.copy(self)
        other.path = self._cache / "snapshots" / commit
        other.files, other.is_partial = ModelFolder(other.path).files, True
        return other

    def has_weights(self) -> bool:
        return any(file.endswith(_WEIGHTS) for file in self.files)

    def other_commits(self) -> list["HubRepository"]:
        """The cache's other snapshots that no branch or tag names, newest first."""
        taken = {self.path.name}
        for reference in self._cache.glob("refs/**/*"):
            with suppress(OSError, ValueError):
                taken.add(reference.read_text().strip())
        return [self.at(commit) for commit in self._commits() if commit not in taken]

    def _commits(self) -> list[str]:
        snapshots = sorted(self._cache.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
        return [snapshot.name for snapshot in snapshots if snapshot.is_dir()]

    def _cache_folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--")).absolute()

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        with suppress(OSError, ValueError):
            commit = (self._cache / "refs" / self._revision).read_text().strip()
            return commit if _COMMIT.fullmatch(commit) else None
        return None

    def _record(self) -> Path:
        settings = [os.environ.get(key) for key in ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")]
        revision = None if self._revision == "main" else self._revision
        return cache_path("listings", "listing.json", self.name, revision, settings)

    def _recall(self) -> bool:
        try:
            record = json.loads(self._record().read_text())
            self.path = Path(record["snapshot"])
            self.files = [file for file in record["files"] if not is_hidden(file)]
        except (OSError, ValueError, KeyError, TypeError):
            return False
        self._write_reference(replace=False)  # an earlier release wrote none
        return True

    def _remember(self) -> None:
        """Cache the listing. Callers wait until a file is here, so that it never hides an earlier download."""
        self._is_new = False
        self._write_reference(replace=True)
        with suppress(OSError):  # a read-only cache costs a request next time
            self._record().parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._record()) as scratch:
                scratch.write_text(json.dumps({"snapshot": str(self.path), "files": self.files}))

    def _write_reference(self, replace: bool) -> None:
        """Write the ref that other programs use to find the files offline, and to see that they are in use."""
        name = self._revision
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

            get = functools.partial(hf_hub_download, self.name, file, revision=self.path.name)
            with self._explaining():
                path = download(lambda bar: get(tqdm_class=bar), self._progress, self._downloaded)
                self._downloaded += path.stat().st_size
        if self._is_new and not self.is_partial and file.endswith(_WEIGHTS):
            self._remember()
        return path

    def refresh(self) -> bool:
        """List the latest files, unless that was already tried. Returns whether it did."""
        return not self._asked_for_latest and not self._list_latest()

    def version(self, files: list[str]) -> object:
        """A conversion from a partly downloaded commit may lack settings, so it gets a separate key."""
        return (
            (self.name, self.path.name, files) if self.is_partial else (self.name, self.path.name)
        )

    def _list_latest(self) -> UnavailableError | None:
        self._asked_for_latest = True
        return self._list(self._revision)

    def _list(self, revision: str) -> UnavailableError | None:
        """Ask the hub for the files. Returns the error if that fails."""
        try:
            with self._explaining():
                info = self._ask(revision)
        except UnavailableError as error:
            return error
        self._cache = self._cache_folder()
        self.path = self._cache / "snapshots" / str(info.sha)
        names = (sibling.rfilename for sibling in info.siblings or ())
        self.files = sorted(name for name in names if not is_hidden(name))
        self._is_new, self.is_partial = True, False
        if any((self.path / file).exists() for file in self.files):
            self._remember()
        return None

    def _ask(self, revision: str) -> Any:
        from huggingface_hub import HfApi, errors
        from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

        ask = functools.partial(HfApi().model_info, self.name, revision=revision, timeout=30)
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
        from huggingface_hub import errors

        try:
            yield
        except Exception as error:
            if _is_offline():
                why = "it is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE"
            elif isinstance(error, errors.GatedRepoError):
                why = "it is gated. Accept its terms on the hub, then set HF_TOKEN"
            elif isinstance(error, errors.RevisionNotFoundError):
                why = f"it has no revision {self._revision!r}. Give a branch, a tag or a commit"
            elif isinstance(error, errors.RepositoryNotFoundError):
                why = "no such path or repository was found. Check the name, or set HF_TOKEN"
            else:
                why = f"{type(error).__name__}: {error}"
            raise UnavailableError(f"Could not get {self.name}: {why}.") from error


def _is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()
