"""Lists and deletes the models on this machine: downloads in the Hugging Face cache, and our conversions."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from llamabind.files import conversion, file_selection
from llamabind.files.header import shard_names
from llamabind.files.source import hub_name
from llamabind.files.storage import cache_root, remove


class LocalModel(NamedTuple):
    """A model's files. `name` loads it, unless it is a conversion of a local folder."""

    name: str
    is_download: bool
    files: list[Path]

    @property
    def size(self) -> int:
        """A file under several names counts once."""
        facts = [file.stat() for file in self.files if file.exists()]
        return sum({(each.st_dev, each.st_ino): each.st_size for each in facts}.values())


def _hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def _repository(snapshot: Path) -> str:
    return snapshot.parents[1].name.removeprefix("models--").replace("--", "/")


def everything() -> list[LocalModel]:
    # Not with the hub's scan_cache_dir, which leaves out a repository that has one broken link.
    snapshots = sorted(_hub_cache().glob("models--*/snapshots/*"))
    found: dict[tuple[str, bool], list[Path]] = {}
    for snapshot in snapshots:
        files = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
        for first in file_selection.ggufs(files):
            shards = [snapshot / name for name in shard_names(first)]
            found.setdefault((f"{_repository(snapshot)}:{first}", True), []).extend(shards)
        if any(file.endswith(".safetensors") for file in files):
            rest = [snapshot / file for file in files if not file.lower().endswith(".gguf")]
            found.setdefault((_repository(snapshot), True), []).extend(rest)
    names = _conversions_of({*snapshots, *_remembered()})
    for file in sorted(cache_root().glob("models/*/*.gguf")):
        found.setdefault((names.get(file, file.name), False), []).append(file)
    return sorted(LocalModel(*key, files) for key, files in found.items())


def _remembered() -> Iterable[Path]:
    """The snapshots in our cached listings. A conversion can outlive the download that it came from."""
    for record in cache_root().glob("listings/*/listing.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            yield Path(json.loads(record.read_text())["snapshot"])


def _conversions_of(snapshots: set[Path]) -> dict[Path, str]:
    kinds = conversion.FLOAT_TYPES + conversion.QUANTIZED_TYPES
    versions = range(1, conversion.CONVERTER_VERSION + 1)
    names = {}
    for snapshot, kind, converter in itertools.product(snapshots, kinds, versions):
        name = _repository(snapshot)
        for is_projector, label in ((False, kind), (True, "mmproj")):
            path = conversion.place(name, (name, snapshot.name), kind, is_projector, converter)
            names[path] = f"{name}:{label}"
    return names


def named(text: str) -> list[LocalModel]:
    """Find models by a name from `llamabind list`, by repository, or by repository and quantization."""
    models, name = everything(), hub_name(text)
    if name is None:
        return [each for each in models if each.name == text]
    own = {
        e.name.partition(":")[2]: e for e in models if e.name.partition(":")[0] == name.repository
    }
    if not name.selector:
        return list(own.values())
    chosen = file_selection.matching(own, name.selector)
    return [e for key, e in own.items() if key in chosen or key.lower() == name.selector.lower()]


def delete(model: LocalModel) -> None:
    """Raises `OSError`."""
    if model.is_download:
        _delete_download(model.files)
        return
    for file in model.files:
        file.unlink(missing_ok=True)
        if not any(file.parent.glob("*.gguf")) and not any(file.parent.glob(".*.tmp")):
            remove(file.parent)


def _delete_download(files: list[Path]) -> None:
    """The hub's library knows which other repositories share a file's bytes."""
    from huggingface_hub import DeleteCacheStrategy

    folder = next(parent for parent in files[0].parents if parent.name.startswith("models--"))
    blobs = {_blob(file) for file in files if file.is_symlink()}
    for file in files:
        file.unlink(missing_ok=True)
    left = [path for path in folder.glob("snapshots/**/*") if path.is_file()]
    blobs -= {_blob(path) for path in left if path.is_symlink()}
    # This field is missing in releases of huggingface_hub from before its shared blob store.
    cache: Any = {"cache_dir": folder.parent} if hasattr(DeleteCacheStrategy, "cache_dir") else {}
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(blob for blob in blobs if blob.parent == folder / "blobs" and left),
        refs=frozenset(),
        repos=frozenset([] if left else [folder]),
        snapshots=frozenset(),
        **cache,
    ).execute()


def _blob(link: Path) -> Path:
    """The repository's own entry, which may in turn be a link into the shared store."""
    return Path(os.path.normpath(link.parent / os.readlink(link)))
