"""Runs the converter and the quantizer, and writes the result to a given file or to the cache."""

import functools
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamabind import checks
from llamabind.capi._library import ffi, lib
from llamabind.errors import ModelLoadError
from llamabind.files.progress import ProgressOption, conversion_pass, report, watch
from llamabind.files.repository import HubRepository, ModelFolder, UnavailableError, files_in
from llamabind.files.storage import cache_path, remove, replacing, scratch_beside
from llamabind.runtime import host, native

ADAPTER = "adapter_model.safetensors"  # PEFT's name for an adapter's weights
CONVERTER_VERSION = 4  # increase it when the converter's output changes
# This marker file says that a conversion uses a Q8_0 projector. Older conversions keep their F16 one.
_QUANTIZED_PROJECTOR = "projector-Q8_0"
# The files other than weights that our converter or llama.cpp's may read.
_READ = re.compile(
    r".*\.(json|jinja|model|tiktoken)|.*(vocab|merges|token)[^/]*\.txt|.*Dense/model\.safetensors"
)
_SNAPSHOT = re.compile(r"checkpoint-\d+/")  # a trainer keeps adding these beside the model
_logger = logging.getLogger("llamabind")
FLOAT_TYPES = ("F32", "F16", "BF16")
# The types that need no importance matrix.
QUANTIZED_TYPES = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def check_type(name: object) -> str:
    upper = name.upper() if isinstance(name, str) else name
    return checks.choice("The quantization", upper, FLOAT_TYPES + QUANTIZED_TYPES)


def weight_files(repository: ModelFolder) -> list[str]:
    files = repository.files
    whole = [f for f in files if f == "model.safetensors"]
    whole = whole or [f for f in files if re.fullmatch(r"model-\d+-of-\d+\.safetensors", f)]
    if whole and "config.json" in files:
        return whole
    return [ADAPTER] if {ADAPTER, "adapter_config.json"} <= set(files) else []


def is_multimodal(repository: ModelFolder) -> bool:
    """Whether it takes images or audio. Newer transformers writes the second file instead of the first."""
    return not {"preprocessor_config.json", "processor_config.json"}.isdisjoint(repository.files)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Could not write {path}: {error}. Check the folder and the free disk space."
        ) from error


def place(name: str, version: object, kind: str, projector: bool, converter: int) -> Path:
    """Where the cache keeps a conversion. `version` is the repository's."""
    label = f"{'mmproj-' if projector else ''}{Path(name).name[:50]}-{kind}.gguf"
    return cache_path("models", label, converter, version, kind)


def _inputs(repository: ModelFolder) -> list[str]:
    data = [f for f in repository.files if _READ.fullmatch(f) and not _SNAPSHOT.match(f)]
    weights = weight_files(repository)
    if weights == [ADAPTER] and not isinstance(repository, HubRepository):
        with suppress(OSError, ValueError, LookupError, TypeError):  # converting reports these
            config = json.loads(repository.fetch("adapter_config.json").read_bytes())
            base = Path(config["base_model_name_or_path"], "config.json").absolute()
            data += [str(base)] if base.is_file() else []
    return data + weights


def _earlier(repository: ModelFolder, kind: str, projector: bool) -> tuple[int, Path] | None:
    """The newest conversion under a key that names this source, and its converter's version.

    Before version 4, the key of a local folder had only the sizes and times of some of its files.
    """
    key: object = repository.name, repository.path.name
    if not isinstance(repository, HubRepository):
        files = [
            f for f in files_in(repository.path) if f.endswith((".json", ".jinja", ".safetensors"))
        ]
        stats = {file: repository.fetch(file).stat() for file in files}
        key = (
            str(repository.path.resolve()),
            [(f, s.st_size, s.st_mtime_ns) for f, s in stats.items()],
        )
    for version in range(CONVERTER_VERSION, 0, -1):
        if (path := place(repository.name, key, kind, projector, version)).exists():
            return version, path
    return None


def is_converted(repository: HubRepository, kind: str) -> bool:
    return _earlier(repository, kind, False) is not None


def _is_untouched_since(repository: ModelFolder, converted: Path) -> bool:
    """This compares ctimes, because a program can set a file's mtime back but not its ctime."""
    if isinstance(repository, HubRepository):
        return True
    paths = [repository.path, *map(repository.fetch, _inputs(repository))]
    changed = max(facts.st_ctime_ns for path in paths for facts in (path.stat(), path.lstat()))
    return changed < converted.stat().st_mtime_ns


def _place_now(repository: ModelFolder, kind: str, projector: bool) -> Path:
    version = repository.version(_inputs(repository))
    return place(repository.name, version, kind, projector, CONVERTER_VERSION)


def cached(
    repository: ModelFolder, kind: str, progress: ProgressOption, projector: bool = False
) -> Path:
    """Return the cached conversion. The first process that needs it creates it."""
    path = _place_now(repository, kind, projector)
    if path.exists():
        return path
    convert = functools.partial(_convert_once, repository, path, kind, progress, projector)
    if not (found := _earlier(repository, kind, projector)):
        return convert()
    version, earlier = found
    if version == CONVERTER_VERSION:  # made from the full commit; our listing is partial
        return earlier
    level = logging.INFO
    try:
        is_complete = projector or not _changed_since(repository, version)
        if is_complete and _is_untouched_since(repository, earlier):
            return _adopt(earlier, path)
        level = logging.WARNING
        return convert()
    except UnavailableError as error:
        _logger.log(level, "Using %s, which an earlier release converted: %s", earlier, error)
        return earlier
    except ModelLoadError as error:
        raise ModelLoadError(
            f"{error} To keep using the file that an earlier release converted, load {earlier}."
        ) from error


def _adopt(earlier: Path, path: Path) -> Path:
    """Link an older conversion under the current key, so that later loads skip these checks."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if earlier.with_name(_QUANTIZED_PROJECTOR).exists():
            path.with_name(_QUANTIZED_PROJECTOR).touch()
        os.link(earlier, path)
    return path if path.exists() else earlier


def projector_type(kind: str) -> str:
    """The type of the projector for a new conversion of this type."""
    return "F16" if kind in FLOAT_TYPES else "Q8_0"


def cached_projector(repository: ModelFolder, kind: str, progress: ProgressOption) -> Path:
    """The projector for the model's conversion of this type."""
    is_quantized = cached(repository, kind, progress).with_name(_QUANTIZED_PROJECTOR).exists()
    return cached(repository, "Q8_0" if is_quantized else "F16", progress, True)


def _changed_since(repository: ModelFolder, version: int) -> bool:
    """Whether an earlier version of the converter left something out of this model."""
    from llamabind.files.converter import generation_config, sentence_config
    from llamabind.files.converter.checkpoint import Checkpoint

    if weight_files(repository) == [ADAPTER]:
        return False
    try:
        checkpoint = Checkpoint(repository, [])
        parts = sentence_config, generation_config
        return any(part.changed_since(checkpoint, version) for part in parts)
    except UnavailableError:
        raise
    except (ModelLoadError, LookupError, TypeError, ValueError, AttributeError):
        return True  # converting again will report what is unsupported or malformed


def _convert_once(
    repository: ModelFolder, path: Path, kind: str, progress: ProgressOption, projector: bool
) -> Path:
    from filelock import FileLock

    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name("lock")):
            for leftover in path.parent.glob(".*.tmp"):  # left by a killed process
                remove(leftover)
            if path.exists():
                return path
            if not projector and is_multimodal(repository) and projector_type(kind) == "Q8_0":
                path.with_name(_QUANTIZED_PROJECTOR).touch()
            with scratch_beside(path) as made:
                from_safetensors(repository, made, kind, progress, projector)
                if _place_now(repository, kind, projector) != path:
                    raise ModelLoadError(
                        f"{repository.name} changed while it was being converted. Try again."
                    )
                made.replace(path)
    return path


def from_safetensors(
    repository: ModelFolder,
    path: Path,
    kind: str,
    progress: ProgressOption,
    projector: bool = False,
) -> None:
    with _writing(path):
        if kind in FLOAT_TYPES or projector:
            with replacing(path) as scratch:
                whole = conversion_pass(progress, 0, 1)
                _write(repository, scratch, kind, whole, projector)
                report(whole, "convert", 1, 1)
        else:
            with scratch_beside(path) as exact:
                _write(repository, exact, None, conversion_pass(progress, 0, 2), False)
                quantize(exact, path, kind, conversion_pass(progress, 1, 2))


def _write(
    repository: ModelFolder, path: Path, kind: str | None, progress: ProgressOption, projector: bool
) -> None:
    from llamabind.files import upstream
    from llamabind.files.converter import write_gguf
    from llamabind.files.converter.checkpoint import UnknownToConverterError

    weights = weight_files(repository)
    tick = functools.partial(report, progress, "convert", 0, 1)  # the scripts report no progress
    if weights == [ADAPTER]:
        return upstream.convert_adapter(repository, path, kind, tick)
    try:
        write_gguf(repository, weights, path, kind, progress, projector)
    except UnknownToConverterError as refusal:
        upstream.convert_model(repository, weights, path, kind, projector, refusal, tick)


def quantize(source: Path, path: Path, kind: str, progress: ProgressOption) -> None:
    native.sync_logs()
    params = ffi.new("llama_model_quantize_params *", lib.llama_model_quantize_default_params())
    params.ftype = getattr(lib, f"LLAMA_FTYPE_{'ALL' if kind == 'F32' else 'MOSTLY'}_{kind}")
    params.nthread = host.default_threads()
    params.max_buf_size = 128 << 20
    stop, done = ffi.new("int32_t *"), ffi.new("float *")

    def run() -> None:
        status = lib.lb_quantize(os.fsencode(source), os.fsencode(scratch), params, stop, done)
        if status != lib.LB_OK:
            raise ModelLoadError(f"Could not quantize to {kind}: {native.reason()}")

    def cancel() -> None:
        stop[0] = 1

    with _writing(path), replacing(path) as scratch:
        watch(run, lambda: report(progress, "convert", int(1000 * done[0]), 1000), cancel)
        report(progress, "convert", 1, 1)
