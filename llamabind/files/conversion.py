"""Run the converter and the quantizer, into a file or into the cache."""

import functools
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamabind import checks
from llamabind.capi._library import ffi, lib
from llamabind.errors import ModelLoadError
from llamabind.files.repository import Folder
from llamabind.files.storage import cache_path, remove, replacing, scratch_beside
from llamabind.runtime import host, native

ADAPTER = "adapter_model.safetensors"  # as PEFT saves one
CONVERTER_VERSION = 3  # raise it when the converter's output changes, to convert again
# Beside a conversion that goes with a Q8_0 projector. Earlier ones keep F16, which their saved images name.
_QUANTIZED_PROJECTOR = "projector-Q8_0"
FLOAT_TYPES = ("F32", "F16", "BF16")
# Those that need no importance matrix.
QUANTIZED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def check_type(name: object) -> str:
    upper = name.upper() if isinstance(name, str) else name
    return checks.choice("The quantization", upper, FLOAT_TYPES + QUANTIZED_TYPES)


def weight_files(repository: Folder) -> list[str]:
    files = repository.files
    whole = [f for f in files if f == "model.safetensors"]
    whole = whole or [f for f in files if re.fullmatch(r"model-\d+-of-\d+\.safetensors", f)]
    if whole and "config.json" in files:
        return whole
    return [ADAPTER] if {ADAPTER, "adapter_config.json"} <= set(files) else []


def sees_images(repository: Folder) -> bool:
    """Or hears audio. Later releases of transformers write the second file in place of the first."""
    return not {"preprocessor_config.json", "processor_config.json"}.isdisjoint(repository.files)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(
            f"Could not write {path}: {error}. Check the folder and the free disk space."
        ) from error


def place(name: str, version: object, kind: str, projector: bool, converter: int) -> Path:
    """Where the cache keeps a conversion. `version` is the repository's."""
    label = f"{'mmproj-' if projector else ''}{Path(name).name[:50]}-{kind}.gguf"
    return cache_path("models", label, converter, version, kind)


def cached(repository: Folder, kind: str, progress: bool | None, projector: bool = False) -> Path:
    """The converted file, made by whichever process asks first."""
    inputs = [f for f in repository.files if f.endswith((".json", ".jinja", ".safetensors"))]
    where = functools.partial(place, repository.name, repository.version(inputs), kind, projector)
    path = where(CONVERTER_VERSION)
    if path.exists():
        return path
    version = next((v for v in range(CONVERTER_VERSION - 1, 1, -1) if where(v).exists()), 1)
    earlier = where(version)
    try:
        if earlier.exists() and (projector or not _lacks_something(repository, version)):
            with suppress(OSError):  # it spares the next start this check
                path.parent.mkdir(parents=True, exist_ok=True)
                if earlier.with_name(_QUANTIZED_PROJECTOR).exists():
                    path.with_name(_QUANTIZED_PROJECTOR).touch()
                os.link(earlier, path)
            return path if path.exists() else earlier
        _convert_once(repository, path, kind, progress, projector)
    except ModelLoadError as error:
        if not earlier.exists():
            raise
        logging.getLogger("llamabind").info("An earlier release's conversion is used: %s", error)
        return earlier
    return path


def projector_type(kind: str) -> str:
    """The type of the projector for a new conversion of this type."""
    return "F16" if kind in FLOAT_TYPES else "Q8_0"


def cached_projector(repository: Folder, kind: str, progress: bool | None) -> Path:
    """The projector for the model's conversion of this type."""
    is_quantized = cached(repository, kind, progress).with_name(_QUANTIZED_PROJECTOR).exists()
    return cached(repository, "Q8_0" if is_quantized else "F16", progress, True)


def _lacks_something(repository: Folder, version: int) -> bool:
    """Whether an earlier version of the converter left something out of this model."""
    from llamabind.files.converter import sentence_config, tokenizer
    from llamabind.files.converter.checkpoint import Checkpoint

    checkpoint = Checkpoint(repository, [])
    if sentence_config.settings(checkpoint):
        return True
    if version > 1:
        return False
    has_more_endings = len(tokenizer.endings(checkpoint)) > 1
    return has_more_endings or tokenizer.composes(checkpoint.json("tokenizer.json"))


def _convert_once(
    repository: Folder, path: Path, kind: str, progress: bool | None, projector: bool
) -> None:
    from filelock import FileLock

    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            for leftover in path.parent.glob(".*.tmp"):  # of a process that was killed
                remove(leftover)
            if not path.exists():
                if not projector and sees_images(repository) and projector_type(kind) == "Q8_0":
                    path.with_name(_QUANTIZED_PROJECTOR).touch()
                from_safetensors(repository, path, kind, progress, projector)


def from_safetensors(
    repository: Folder, path: Path, kind: str, progress: bool | None, projector: bool = False
) -> None:
    with _writing(path):
        if kind in FLOAT_TYPES or projector:
            with replacing(path) as scratch:
                _write(repository, scratch, kind, progress, projector)
        else:
            with scratch_beside(path) as exact:
                _write(repository, exact, None, progress, False)
                quantize(exact, path, kind)


def _write(
    repository: Folder, path: Path, kind: str | None, progress: bool | None, projector: bool
) -> None:
    from llamabind.files import upstream
    from llamabind.files.converter import write_gguf
    from llamabind.files.converter.checkpoint import ForeignError

    weights = weight_files(repository)
    if weights == [ADAPTER]:
        return upstream.convert_adapter(repository, path, kind)
    try:
        write_gguf(repository, weights, path, kind, progress, projector)
    except ForeignError as refusal:
        upstream.convert_model(repository, weights, path, kind, projector, refusal)


def quantize(source: Path, path: Path, kind: str) -> None:
    native.sync_logs()
    params = ffi.new("llama_model_quantize_params *", lib.llama_model_quantize_default_params())
    params.ftype = getattr(lib, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    params.nthread = host.default_threads()
    params.max_buf_size = 128 << 20
    with _writing(path), replacing(path) as scratch:
        if lib.lb_quantize(os.fsencode(source), os.fsencode(scratch), params) != lib.LB_OK:
            raise ModelLoadError(f"Could not quantize to {kind}: {native.reason()}")
