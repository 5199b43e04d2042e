"""Run the converter and the quantizer, into a file or into the cache."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamabind import checks
from llamabind.capi._library import ffi, lib
from llamabind.errors import ModelLoadError
from llamabind.files.repository import Folder
from llamabind.files.storage import cache_path, replacing, scratch_beside
from llamabind.runtime import host, native

CONVERTER_VERSION = 1  # raise it when the converter's output changes, to convert again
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
    if "config.json" not in repository.files:
        return []
    if "model.safetensors" in repository.files:
        return ["model.safetensors"]
    return [f for f in repository.files if re.fullmatch(r"model-\d+-of-\d+\.safetensors", f)]


def sees_images(repository: Folder) -> bool:
    return "preprocessor_config.json" in repository.files


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(
            f"Could not write {path}: {error}. Check the folder and the free disk space."
        ) from error


def cached(repository: Folder, kind: str, progress: bool | None, projector: bool = False) -> Path:
    """The converted file, made by whichever process asks first."""
    inputs = [f for f in repository.files if f.endswith((".json", ".jinja", ".safetensors"))]
    label = f"{'mmproj-' * projector}{Path(repository.name).name[:50]}-{kind}.gguf"
    path = cache_path("models", label, CONVERTER_VERSION, repository.version(inputs), kind)
    if not path.exists():
        from filelock import FileLock

        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name("lock")):
                for leftover in path.parent.glob(".*.tmp"):  # of a process that was killed
                    leftover.unlink()
                if not path.exists():
                    from_safetensors(repository, path, kind, progress, projector)
    return path


def from_safetensors(
    repository: Folder, path: Path, kind: str, progress: bool | None, projector: bool = False
) -> None:
    from llamabind.files.converter import write_gguf

    weights = weight_files(repository)
    with _writing(path):
        if kind in FLOAT_TYPES:
            with replacing(path) as scratch:
                write_gguf(repository, weights, scratch, kind, progress, projector)
        else:
            with scratch_beside(path) as exact:
                write_gguf(repository, weights, exact, None, progress)
                quantize(exact, path, kind)


def quantize(source: Path, path: Path, kind: str) -> None:
    native.sync_logs()
    params = ffi.new("llama_model_quantize_params *", lib.llama_model_quantize_default_params())
    params.ftype = getattr(lib, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    params.nthread = host.default_threads()
    params.max_buf_size = 128 << 20
    with _writing(path), replacing(path) as scratch:
        if lib.lb_quantize(os.fsencode(source), os.fsencode(scratch), params) != lib.LB_OK:
            raise ModelLoadError(f"Could not quantize to {kind}: {native.reason()}")
