"""`llamabind.convert`."""

import os
from pathlib import Path

from llamabind import checks
from llamabind.errors import InvalidInputError
from llamabind.files import conversion
from llamabind.files.header import read_model
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Source, locate, projector_beside


def convert(
    source: Source,
    path: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    revision: str | None = None,
    progress: bool | None = None,
) -> Path:
    """Write `source` to `path` as a GGUF file: at F16, or at a type such as "Q4_K_M".

    `quantize` names that type, and `revision` and `progress` are as for `Model`.
    The source is safetensors, or a GGUF of 16 or 32 bits to quantize. Returns the path.
    A vision model's projector is written beside it, with "mmproj-" before the name.
    """
    target = checks.path("path", path)
    kind = None if quantize is None else conversion.check_type(quantize)
    found = locate(source, revision, check_progress(progress))
    if found.repository and not found.gguf:
        if kind and found.quantization not in (None, kind):
            raise InvalidInputError(
                f"The source asks for {found.quantization} and quantize for {kind}. Give one."
            )
        kind = kind or found.quantization or "F16"
        conversion.from_safetensors(found.repository, target, kind, progress)
        if conversion.sees_images(found.repository):
            conversion.from_safetensors(
                found.repository,
                projector_beside(target),
                conversion.projector_type(kind),
                progress,
                True,
            )
    elif kind:
        headers = read_model(found.path(progress))
        for header in headers:
            refuse_unfinished(header)  # quantized zeros could no longer be told from weights
        conversion.quantize(headers[0].path, target, kind)
    else:
        raise InvalidInputError(
            f"{found.gguf} is not a safetensors model. To quantize a GGUF, give a type such as Q8_0."
        )
    return target
