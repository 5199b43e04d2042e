"""A set of model files: a local folder, or a repository on the Hugging Face hub.

A hub repository's listing is remembered, so a model that was fetched once opens with no request,
and without importing the hub's client.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamabind.errors import ModelLoadError
from llamabind.files.progress import bar_class
from llamabind.files.storage import cache_path, replacing


class Folder:
    """The files of a local folder, and of the folders directly within it."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path
        found = [*path.glob("*"), *path.glob("*/*")]
        self.files = sorted(p.relative_to(path).as_posix() for p in found if p.is_file())

    def fetch(self, file: str) -> Path:
        return self.path / file

    def refresh(self) -> bool:
        """List the files again if the listing was an old one. Returns whether it was."""
        return False

    def version(self, files: list[str]) -> object:
        """A value that changes when any of these files does."""
        stats = {file: (self.path / file).stat() for file in files}
        return str(self.path.resolve()), [(f, s.st_size, s.st_mtime_ns) for f, s in stats.items()]


class HubRepository(Folder):
    """The files of a repository on the hub, each downloaded when it is asked for."""

    def __init__(self, name: str, revision: str | None, progress: bool | None) -> None:
        self.name, self._revision, self._progress = name, revision, progress
        settings = [os.environ.get(key) for key in ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE")]
        self._record = cache_path("listings", "listing.json", name, revision, settings)
        self._remembered = True
        try:
            record = json.loads(self._record.read_text())
            self.path, self.files = Path(record["snapshot"]), list(record["files"])
        except (OSError, ValueError, KeyError, TypeError):
            self._list()

    def fetch(self, file: str) -> Path:
        if (self.path / file).exists():
            return self.path / file
        from huggingface_hub import hf_hub_download

        with self._explaining():
            bar = bar_class(self._progress)
            return Path(hf_hub_download(self.name, file, revision=self.path.name, tqdm_class=bar))

    def refresh(self) -> bool:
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
        from huggingface_hub import HfApi, constants

        self._remembered = False
        cache = Path(constants.HF_HUB_CACHE, "models--" + self.name.replace("/", "--")).absolute()
        try:
            with self._explaining():
                info = HfApi().model_info(self.name, revision=self._revision, timeout=30)
        except ModelLoadError:
            # Another tool may have downloaded the files.
            commit = self._revision or "main"
            with suppress(OSError):
                commit = (cache / "refs" / commit).read_text().strip()
            cached = Folder(cache / "snapshots" / commit)
            if not (cached_will_do and cached.files):
                raise
            self.path, self.files = cached.path, cached.files
            return
        self.path = cache / "snapshots" / str(info.sha)
        self.files = sorted(sibling.rfilename for sibling in info.siblings or ())
        with suppress(OSError):  # a read-only cache costs a request next time
            self._record.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._record) as scratch:
                scratch.write_text(json.dumps({"snapshot": str(self.path), "files": self.files}))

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
