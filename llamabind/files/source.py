"""Resolves a source, which is a path or a model's name, to a local GGUF file."""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from llamabind import checks
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files import conversion, file_selection, names, ollama
from llamabind.files.header import Header, read_header, read_model, shard_names
from llamabind.files.progress import ProgressOption, cancellable
from llamabind.files.progress import check as check_progress
from llamabind.files.repository import HubRepository, ModelFolder, UnavailableError
from llamabind.files.storage import stamp

Source: TypeAlias = str | os.PathLike[str]
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.I)


@dataclass(frozen=True)
class Located:
    """A model that has been found, but not yet downloaded or converted."""

    repository: ModelFolder | None
    gguf: str | None  # None for safetensors
    quantization: str | None = None
    stored: ollama.OllamaModel | None = None  # for a model in Ollama's store

    @cancellable
    def headers(self, progress: ProgressOption) -> list[Header]:
        """The header of each shard. The model is downloaded and converted first if necessary."""
        if not self.stored:
            return read_model(self.path(progress))
        first, *rest = map(read_header, self.stored.shards)
        return [replace(first, metadata=first.metadata | self.stored.settings), *rest]

    def weights(self) -> list[Path]:
        """The weight files as they were published, downloaded if need be."""
        if self.stored:
            return self.stored.shards
        if self.repository is None:
            return [Path(name) for name in shard_names(str(self.gguf))]
        wanted = self._weight_files(self.repository)
        if missing := [name for name in wanted if name not in self.repository.files]:
            raise ModelLoadError(f"A shard is missing: {self.repository.name} has no {missing[0]}.")
        return [self.repository.fetch(name) for name in wanted]

    def _weight_files(self, repository: ModelFolder) -> list[str]:
        return shard_names(self.gguf) if self.gguf else conversion.weight_files(repository)

    def is_cached(self, hub: HubRepository) -> bool:
        """Whether a model from the hub opens without a download of its weights."""
        if all((hub.path / file).exists() for file in self._weight_files(hub)):
            return True
        return not self.gguf and conversion.is_converted(hub, self.quantization or "F16")

    @cancellable
    def path(self, progress: ProgressOption) -> Path:
        if self.repository is None:
            return Path(str(self.gguf))
        if self.gguf:
            return self.weights()[0]
        return conversion.cached(self.repository, self.quantization or "F16", progress)

    def projector(self, progress: ProgressOption) -> Path | None:
        """The projector that was published with the model, if one was."""
        if self.stored:
            return self.stored.projector
        repository = self.repository
        if repository is None:
            model = Path(str(self.gguf))
            beside = [path.name for path in model.parent.glob("*") if os.path.isfile(path)]
            return _local_projector(model.parent, beside, model.name, is_repository=False)
        if not self.gguf:
            if not conversion.is_multimodal(repository):
                return None
            return conversion.cached_projector(repository, self.quantization or "F16", progress)
        folder = repository.path
        if not isinstance(repository, HubRepository):
            return _local_projector(folder, repository.files, self.gguf, is_repository=True)
        chosen = file_selection.projector(
            repository.files, self.gguf, lambda file: (folder / file).exists()
        )
        return repository.fetch(chosen) if chosen else None


def _local_projector(
    folder: Path, files: list[str], model: str, *, is_repository: bool
) -> Path | None:
    """A user's folder can hold unrelated models, so a generic name is checked against the headers."""

    def width(file: str) -> object:
        return read_header(folder / file).key("embedding_length")

    def could_use_it(other: str) -> bool:
        try:
            return width(other) == width(model)
        except ModelLoadError:
            return True

    def may_be_for_others(generic: str, others: list[str]) -> bool:
        return _names_differ(folder / generic, folder / model) or any(map(could_use_it, others))

    chosen = file_selection.projector(
        files,
        model,
        lambda file: True,
        is_repository=is_repository,
        may_be_for_others=may_be_for_others,
    )
    return folder / chosen if chosen else None


def _names_differ(projector: Path, model: Path) -> bool:
    """Whether the two files say that they were converted from different checkpoints."""
    try:
        its, ours = read_header(projector).metadata, read_header(model).metadata
    except ModelLoadError:  # loading it reports the damage
        return False
    if its.get("general.type") != "mmproj":  # an older projector is named after its vision tower
        return False
    stated = file_selection.model_name(str(its.get("general.name", "")))
    own = file_selection.model_name(str(ours.get("general.name", "")))
    return bool(stated and own) and stated not in (own, file_selection.model_name(model.name))


def projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def hub_name(source: Source) -> names.HubName | None:
    """Parse a source as a hub name. Returns None if it is a path."""
    path = checks.path("source", source)
    if not isinstance(source, str) or os.path.exists(path) or _folder_with_selector(source):
        return None
    name = names.parse(source)
    if name and not name.is_link and _URL.match(source.strip()):
        return None
    if name and not name.is_link and source.lower().endswith(".gguf") and ":" not in source:
        is_a_mistyped_path = os.path.isdir(source.partition("/")[0])
        return None if is_a_mistyped_path else name
    return name


def _folder_with_selector(source: str) -> tuple[Path, str] | None:
    name, colon, selector = source.rpartition(":")
    is_folder = colon and os.path.isdir(os.path.expanduser(name))
    return (checks.path("source", name), selector) if is_folder else None


@cancellable
def locate(
    source: Source,
    revision: str | None = None,
    progress: ProgressOption = None,
    latest: bool = False,
    *,
    to_convert: bool = False,
) -> Located:
    """With `latest`, a hub name means the hub's latest commit, and not the cache's.

    With `to_convert`, a local folder means its checkpoint, even if it also holds a GGUF.
    """
    check_progress(progress)
    if revision is not None:
        checks.c_string("revision", revision)
    if name := hub_name(source):
        if revision is not None and name.revision not in (None, revision):
            raise InvalidInputError(
                f"The source names the revision {name.revision}, but revision is {revision}. Give only one."
            )
        revision = revision or name.revision
        repository = HubRepository(name.repository, revision, progress, latest)
        return (_on_hub if revision or latest else _on_hub_or_earlier)(repository, name.selector)
    if revision is not None:
        raise InvalidInputError(f"revision applies to hub names, and {source} is a local model.")
    if isinstance(source, str) and source.lower().startswith(ollama.SCHEME):
        stored = ollama.find(source)
        return Located(None, str(stored.shards[0]), stored=stored)
    path, selector = checks.path("source", source), ""
    if isinstance(source, str) and not os.path.exists(path):
        if url := _URL.match(source):
            raise ModelLoadError(
                f"This {url[1]}:// address is not supported. A source is a local path, a model on "
                "the Hugging Face hub or an ollama:// name, so download the file first and give its path."
            )
        path, selector = _folder_with_selector(source) or (path, "")
    if not os.path.isdir(path):
        return Located(None, str(path))
    return _in_folder(ModelFolder(path), selector, to_convert)


def _in_folder(folder: ModelFolder, selector: str, to_convert: bool) -> Located:
    weights = conversion.weight_files(folder)
    if selector.lower().endswith(".gguf") or not weights:
        return _choose(folder, selector)
    if to_convert:
        return Located(folder, None, conversion.check_type(selector) if selector else None)
    if (found := _choose(folder, selector)).gguf:
        made, *saved = (os.path.getmtime(folder.path / name) for name in [found.gguf, *weights])
        # This is not an error, because a download or a copy writes the files in any order.
        if made < max(saved):
            logging.getLogger("llamabind").warning(
                "Using %s, which is older than the checkpoint beside it. If the checkpoint has "
                "changed, convert it again. Otherwise, give the GGUF's own path.",
                folder.path / found.gguf,
            )
    return found


def _on_hub(repository: HubRepository, selector: str) -> Located:
    try:
        return _choose(repository, selector)
    except ModelLoadError as error:
        if not repository.refresh():
            if repository.is_partial:
                raise UnavailableError(
                    f"{error}\nOffline mode is on or the hub did not answer, so only downloaded files were searched."
                ) from None
            raise
    return _choose(repository, selector)


def _on_hub_or_earlier(repository: HubRepository, selector: str) -> Located:
    """A download of any one file moves `refs/main`. That must not stop a model from opening offline."""
    try:
        found = _on_hub(repository, selector)
    except UnavailableError as error:
        if not (earlier := _earlier(repository, selector)):
            raise
        reason = error
    else:
        if found.is_cached(repository) or not (earlier := _earlier(repository, selector, found)):
            return found
        try:
            found.weights()
            return found
        except UnavailableError as error:
            reason = error
    logging.getLogger("llamabind").warning(
        "Using an earlier download of %s, since commit %s could not be downloaded: %s",
        *(repository.name, repository.path.name, reason),
    )
    return earlier


def _earlier(hub: HubRepository, selector: str, wanted: Located | None = None) -> Located | None:
    for other in hub.other_commits():
        with suppress(ModelLoadError):
            found = _choose(other, selector)
            if found.is_cached(other) and (not wanted or found.gguf == wanted.gguf):
                return found
    return None


def _choose(repository: ModelFolder, selector: str) -> Located:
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
    """This is memoized, because a server verifies a model several times per load, and on each reload."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
