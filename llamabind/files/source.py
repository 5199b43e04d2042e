"""From what a user calls a model to a local GGUF file."""

import functools
import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from llamabind import checks
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files import conversion, file_selection, names
from llamabind.files.header import shard_names
from llamabind.files.repository import Folder, HubRepository
from llamabind.files.storage import stamp

Source: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Located:
    """A model that has been found, but not yet downloaded or converted."""

    repository: Folder | None
    gguf: str | None  # None for safetensors
    quantization: str | None = None

    def weights(self) -> list[Path]:
        """The weight files as they were published, downloaded if need be."""
        if self.repository is None:
            return [Path(name) for name in shard_names(str(self.gguf))]
        wanted = shard_names(self.gguf) if self.gguf else conversion.weight_files(self.repository)
        if missing := [name for name in wanted if name not in self.repository.files]:
            raise ModelLoadError(f"A shard is missing: {self.repository.name} has no {missing[0]}.")
        return [self.repository.fetch(name) for name in wanted]

    def path(self, progress: bool | None) -> Path:
        if self.repository is None:
            return Path(str(self.gguf))
        if self.gguf:
            return self.weights()[0]
        return conversion.cached(self.repository, self.quantization or "F16", progress)

    def projector(self, progress: bool | None) -> Path | None:
        """The projector that was published with the model, if one was."""
        if self.repository is None:
            model = Path(str(self.gguf))
            beside = [path.name for path in model.parent.glob("*mmproj*")]
            beside = [name for name in beside if file_selection.may_belong(name, model.name)]
            chosen = file_selection.projector(beside, model.name, lambda name: True)
            return model.with_name(chosen) if chosen else None
        if not self.gguf:
            if not conversion.sees_images(self.repository):
                return None
            return conversion.cached_projector(
                self.repository, self.quantization or "F16", progress
            )
        folder = self.repository.path
        chosen = file_selection.projector(
            self.repository.files, self.gguf, lambda f: (folder / f).exists()
        )
        return self.repository.fetch(chosen) if chosen else None


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def hub_name(source: Source) -> names.HubName | None:
    """What a source means on the hub, unless it means a path."""
    path = checks.path("source", source)
    if not isinstance(source, str) or os.path.exists(path) or _folder_with_selector(source):
        return None
    name = names.parse(source)
    if name and not name.is_link and source.lower().endswith(".gguf") and ":" not in source:
        is_a_mistyped_path = os.path.isdir(source.partition("/")[0])
        return None if is_a_mistyped_path else name
    return name


def _folder_with_selector(source: str) -> tuple[Path, str] | None:
    name, colon, selector = source.rpartition(":")
    is_folder = colon and os.path.isdir(os.path.expanduser(name))
    return (checks.path("source", name), selector) if is_folder else None


def locate(source: Source, revision: str | None = None, progress: bool | None = None) -> Located:
    if revision is not None:
        checks.c_string("revision", revision)
    if name := hub_name(source):
        if revision is not None and name.revision not in (None, revision):
            raise InvalidInputError(
                f"The source names the revision {name.revision}, and revision= {revision}. Give one."
            )
        repository = HubRepository(name.repository, revision or name.revision, progress)
        try:
            return _choose(repository, name.selector)
        except ModelLoadError:
            if not repository.refresh():
                raise
        return _choose(repository, name.selector)
    if revision is not None:
        raise InvalidInputError(f"revision applies to hub names, and {source} is a local path.")
    path, selector = checks.path("source", source), ""
    if isinstance(source, str) and not os.path.exists(path):
        path, selector = _folder_with_selector(source) or (path, "")
    return _choose(Folder(path), selector) if os.path.isdir(path) else Located(None, str(path))


def _choose(repository: Folder, selector: str) -> Located:
    matches = file_selection.matching(repository.files, selector)
    if len(matches) == 1:
        return Located(repository, matches[0])
    if not matches and conversion.weight_files(repository):
        return Located(repository, None, conversion.check_type(selector) if selector else None)
    ggufs = file_selection.ggufs(repository.files)
    if not selector and len(ggufs) == 1 and "mmproj" not in ggufs[0].lower():
        return Located(repository, ggufs[0])
    if not ggufs:
        raise ModelLoadError(f"{repository.name} holds no GGUF file and no safetensors model.")
    problem = "is ambiguous" if matches else "matches no file"
    listed = matches or file_selection.models(ggufs) or ggufs
    choices = "".join(f"\n  {repository.name}:{file}" for file in listed)
    asked = f"{repository.name}:{selector}".rstrip(":")
    raise ModelLoadError(f"{asked} {problem}. Choose one of:{choices}")


def check_digests(sha256: str | Sequence[str]) -> list[str]:
    digests = [sha256] if isinstance(sha256, str) else checks.items("sha256", sha256, "digests")
    if not all(isinstance(d, str) and re.fullmatch("[0-9a-fA-F]{64}", d) for d in digests):
        raise InvalidInputError(f"sha256 must be 64 hexadecimal digits, not {checks.show(sha256)}.")
    return [digest.lower() for digest in digests]


def verify(files: Sequence[Path], digests: Sequence[str]) -> None:
    if len(digests) != len(files):
        raise InvalidInputError(
            f"The model has {len(files)} weight files, so sha256 must list {len(files)} digests."
        )
    for path, expected in zip(files, digests, strict=True):
        try:
            digest = _sha256(path, *stamp(path))
        except OSError as error:
            raise ModelLoadError(f"{path} cannot be read: {error}.") from None
        if digest != expected:
            raise ModelLoadError(
                f"{path} has sha256 {digest}, not {expected}. "
                "Delete it and download it again, or correct the digest."
            )


@functools.lru_cache(256)
def _sha256(path: Path, *its_stamp: int) -> str:
    """A server checks a model at each of several steps, and at each reload."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
