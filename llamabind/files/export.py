"""`llamabind.convert`."""

import os
from pathlib import Path

from llamabind import checks
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files import conversion
from llamabind.files.header import read_header, shard_names
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import ProgressOption, cancellable, conversion_pass
from llamabind.files.source import Located, Source, locate, projector_beside


@cancellable
def convert(
    source: Source,
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    progress: ProgressOption = None,
) -> Path:
    """Write `source` to `path` as a GGUF file: at F16, or at a type such as "Q4_K_M".

    `quantize` names that type, and `revision` and `progress` are as for `Model`.
    The source is safetensors, or a GGUF of 16 or 32 bits to quantize. Returns the path.
    A vision model's projector is written beside it, with "mmproj-" before the name.
    It never replaces a file of the source, a safetensors file or another model's projector.
    """
    target = checks.path("path", path)
    kind = None if quantize is None else conversion.check_type(quantize)
    found = locate(source, revision, progress, to_convert=True)
    if found.repository and not found.gguf:
        if kind and found.quantization not in (None, kind):
            raise InvalidInputError(
                f"The source's name asks for {found.quantization}, but quantize is {kind}. Give only one."
            )
        kind = kind or found.quantization or "F16"
        outputs = [(target, kind, False)]
        if conversion.is_multimodal(found.repository):
            outputs.append((projector_beside(target), conversion.projector_type(kind), True))
        for output, _, is_projector in outputs:
            _check_target(output, found, is_projector)
        for output, its_kind, is_projector in outputs:
            conversion.from_safetensors(found.repository, output, its_kind, progress, is_projector)
    elif kind:
        if found.stored and (found.stored.settings or len(found.stored.shards) > 1):
            raise InvalidInputError(
                f"{source} is split or has settings in its manifest, which a quantized file would "
                f"lose. To quantize the weights alone, give the path {found.gguf}."
            )
        headers = found.headers(progress)
        _check_target(target, found)
        for header in headers:
            refuse_unfinished(header)  # after quantizing, the damage could not be detected
        conversion.quantize(headers[0].path, target, kind, conversion_pass(progress, 0, 1))
    else:
        raise InvalidInputError(
            f"{found.gguf} is not a safetensors model. To quantize a GGUF, give a type such as Q8_0."
        )
    return target


def files_of(found: Located) -> list[Path]:
    """Where a model's files are, or will be once they are downloaded."""
    if found.repository is None:
        return found.weights()
    names = shard_names(found.gguf) if found.gguf else []
    # Other GGUF files there are other models, or earlier conversions of this one.
    names += [name for name in found.repository.files if not name.lower().endswith(".gguf")]
    return [found.repository.path / name for name in names]


def _check_target(target: Path, found: Located, is_projector: bool = False) -> None:
    real = Path(os.path.realpath(target))  # the file that is written, even for "missing/../m.gguf"
    if ".safetensors" in (target.suffix.lower(), real.suffix.lower()):
        problem = "is a name for a checkpoint's weights, but converting writes a GGUF"
    elif not real.is_file():
        return
    elif any(path.exists() and path.samefile(real) for path in files_of(found)):
        problem = "is one of the source's files, and converting would overwrite it"
    elif _is_projector(real) != is_projector:
        kind = "is not a projector" if is_projector else "is a projector"
        problem = f"{kind}, and converting would overwrite it"
    else:
        return
    raise InvalidInputError(f"{target} {problem}. Name another output.")


def _is_projector(path: Path) -> bool:
    try:
        return read_header(path).metadata.get("general.architecture") == "clip"
    except ModelLoadError:
        return False
