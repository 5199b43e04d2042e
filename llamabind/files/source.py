"""From what a user calls a model to a local GGUF file."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeAlias

from llamabind import checks
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files import conversion
from llamabind.files.header import shard_names
from llamabind.files.repository import Folder, HubRepository

Source: TypeAlias = str | os.PathLike[str]
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.A)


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
        names = shard_names(self.gguf) if self.gguf else conversion.weight_files(self.repository)
        if missing := [name for name in names if name not in self.repository.files]:
            raise ModelLoadError(f"A shard is missing: {self.repository.name} has no {missing[0]}.")
        return [self.repository.fetch(name) for name in names]

    def path(self, progress: bool | None) -> Path:
        if self.repository is None:
            return Path(str(self.gguf))
        if self.gguf:
            return self.weights()[0]
        return conversion.cached(self.repository, self.quantization or "F16", progress)

    def projector(self, progress: bool | None) -> Path | None:
        """The projector that was published with the model, if one was."""
        if self.repository is None:
            beside = projector_beside(Path(str(self.gguf)))
            return beside if os.path.exists(beside) else None
        if not self.gguf:
            seeing = conversion.sees_images(self.repository)
            return conversion.cached(self.repository, "F16", progress, True) if seeing else None
        files = [f for f in self.repository.files if re.search(r"mmproj.*\.gguf$", f, re.I)]
        # Its own if it has one, else at 16 bits: projectors suffer from quantization.
        own = projector_beside(Path(self.gguf)).as_posix()
        files.sort(
            key=lambda file: (file != own, not re.search("(?<!b)f16", file, re.I), "16" not in file)
        )
        return self.repository.fetch(files[0]) if files else None


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def locate(source: Source, revision: str | None = None, progress: bool | None = None) -> Located:
    path = checks.path("source", source)
    name, selector = str(path), ""
    if isinstance(source, str) and not os.path.exists(path):
        name, colon, selector = source.rpartition(":")
        if not colon or not (_HUB_NAME.fullmatch(name) or os.path.isdir(os.path.expanduser(name))):
            name, selector = source, ""
        path = checks.path("source", name)
    local = (
        os.path.exists(path)
        or not _HUB_NAME.fullmatch(name)
        or (name.lower().endswith(".gguf") and not selector)
    )
    if revision is not None:
        checks.c_string("revision", revision)
        if local:
            raise InvalidInputError(f"revision applies to hub names, and {name} is a local path.")
    if local and not os.path.isdir(path):
        return Located(None, str(path))
    repository = Folder(path) if local else HubRepository(name, revision, progress)
    try:
        return _choose(repository, selector)
    except ModelLoadError:
        if not repository.refresh():
            raise
    return _choose(repository, selector)


def _choose(repository: Folder, selector: str) -> Located:
    ggufs = sorted({shard_names(f)[0] for f in repository.files if f.lower().endswith(".gguf")})
    models = [file for file in ggufs if "mmproj" not in file.lower()]
    if selector.lower().endswith(".gguf"):
        wanted = shard_names(selector)[0]
        matches = [f for f in ggufs if f == wanted] or [
            f for f in ggufs if PurePosixPath(f).name == wanted
        ]
    else:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(selector)}(?![a-z0-9_])", re.I)
        matches = [file for file in models if not selector or word.search(file)]
    if len(matches) == 1:
        return Located(repository, matches[0])
    if not matches and conversion.weight_files(repository):
        return Located(repository, None, conversion.check_type(selector) if selector else None)
    if not ggufs:
        raise ModelLoadError(f"{repository.name} holds no GGUF file and no safetensors model.")
    problem = "is ambiguous" if matches else "matches no file"
    choices = "".join(f"\n  {repository.name}:{file}" for file in matches or models or ggufs)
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
        digest = hashlib.sha256()
        try:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        except OSError as error:
            raise ModelLoadError(f"{path} cannot be read: {error}.") from None
        if digest.hexdigest() != expected:
            raise ModelLoadError(
                f"{path} has sha256 {digest.hexdigest()}, not {expected}. "
                "Delete it and download it again, or correct the digest."
            )
