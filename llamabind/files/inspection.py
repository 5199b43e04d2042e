"""`llamabind.inspect`."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamabind.capi._library import ffi
from llamabind.files.header import Tensor
from llamabind.files.progress import ProgressOption
from llamabind.files.source import Source, locate


@dataclass(frozen=True)
class ModelInfo:
    """A model's description. Tensor shapes are in ggml's order, innermost first. Sizes are in bytes."""

    path: Path
    architecture: str
    parameters: int
    quantization: str
    size: int
    n_ctx_train: int | None
    chat_template: str | None = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)
    tensors: tuple[Tensor, ...] = field(repr=False)


def inspect(
    source: Source, *, revision: str | None = None, progress: ProgressOption = None
) -> ModelInfo:
    """Describe a model from its header alone. A model on the hub is downloaded first.

    `source`, `revision` and `progress` are as for `Model`.
    """
    headers = locate(source, revision, progress).headers(progress)
    metadata, tensors = headers[0].metadata, tuple(t for header in headers for t in header.tensors)
    largest = max(tensors, key=lambda tensor: tensor.size).type if tensors else "none"
    declared = ffi.typeof("enum llama_ftype").elements.get(metadata.get("general.file_type"), "")
    return ModelInfo(
        path=headers[0].path,
        architecture=str(metadata.get("general.architecture", "unknown")),
        parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        quantization=declared.partition("_MOSTLY_")[2] or largest,
        size=sum(tensor.size for tensor in tensors),
        n_ctx_train=headers[0].key("context_length"),
        chat_template=metadata.get("tokenizer.chat_template"),
        metadata=metadata,
        tensors=tensors,
    )
