"""Writes a GGUF file. Each tensor is read only while it is being written, one block at a time."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from llamabind.errors import ModelLoadError
from llamabind.files.converter.checkpoint import Checkpoint, StoredTensor
from llamabind.files.progress import ProgressOption, bar_class, report, shows_bar

_BLOCK = 1 << 20  # values


@dataclass
class _Pending:
    """A tensor that is still to be read and written."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[np.float32]]
    unit: int  # blocks are whole multiples of this
    kind: str

    @property
    def nbytes(self) -> int:
        size, n_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // size * n_bytes

    def tofile(self, file: BinaryIO) -> None:
        """With `nbytes`, this is all that GGUFWriter asks of an array."""
        total, block = math.prod(self.shape), max(1, _BLOCK // self.unit) * self.unit
        for start in range(0, total, block):
            values = self.read(start, min(block, total - start))
            if not np.abs(values).max() <= (65504 if self.kind == "F16" else 3.4e38):
                raise ModelLoadError(
                    f"{self.name} has values that are not finite as {self.kind}. "
                    "Convert to BF16, or check the download."
                )
            file.write(gguf.quantize(values, gguf.GGMLQuantizationType[self.kind]).tobytes())


class GgufOutput:
    """Collects metadata and tensors, and writes them as one GGUF."""

    def __init__(self, checkpoint: Checkpoint, architecture: gguf.MODEL_ARCH, layers: int) -> None:
        if not 0 < layers <= 512:
            raise checkpoint.unsupported(f"it has {layers} layers")
        self.writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
        self.writer.add_name(
            Path(checkpoint.repository.name).name.encode(errors="replace").decode()
        )
        self._checkpoint = checkpoint
        self._names = gguf.get_tensor_name_map(architecture, layers)
        self._matrices: list[_Pending] = []
        self._exact: list[_Pending] = []  # always F32

    def name(self, stored_name: str) -> str:
        name = self._names.get_name(stored_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise self._checkpoint.unsupported(f"it has an unknown tensor, {stored_name}")
        return name

    def add(
        self, name: str, tensor: StoredTensor, *, head_size: int = 0, f32: bool = False
    ) -> None:
        """With `head_size`, reorder each head's rows from transformers' RoPE layout to ggml's."""
        width = math.prod(tensor.shape[1:])

        def read(start: int, count: int) -> NDArray[np.float32]:
            values = tensor.read(start, count)
            if head_size:
                return values.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2).ravel()
            return values

        unit = head_size * width or 1
        if f32 or len(tensor.shape) == 1:
            self._exact.append(_Pending(name, tensor.shape, read, unit, "F32"))
        else:
            self._matrices.append(_Pending(name, tensor.shape, read, unit, tensor.dtype))

    def add_values(self, name: str, values: NDArray[np.float32]) -> None:
        self._exact.append(_Pending(name, values.shape, lambda i, n: values[i : i + n], 1, "F32"))

    def write(self, path: Path, kind: str | None, progress: ProgressOption) -> None:
        kind = kind or self._matrices[0].kind
        for matrix in self._matrices:
            matrix.kind = "F16" if kind == "Q8_0" and matrix.shape[-1] % 32 else kind
        tensors: list[Any] = sorted(self._exact + self._matrices, key=lambda tensor: tensor.name)
        writer = self.writer
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for tensor in tensors:
            # With the raw type, the dtype only says that the shape counts elements, not bytes.
            raw, dtype = gguf.GGMLQuantizationType[tensor.kind], np.dtype(np.float32)
            writer.add_tensor_info(tensor.name, tensor.shape, dtype, tensor.nbytes, raw)
        total = sum(tensor.nbytes for tensor in tensors)
        bar = bar_class(shows_bar(progress))(
            total=total, desc="Converting", unit="B", unit_scale=True
        )
        with contextlib.closing(writer), bar:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            done = 0
            for tensor in tensors:
                report(progress, "convert", done, total)
                writer.write_tensor_data(tensor)
                done += tensor.nbytes
                bar.update(tensor.nbytes)
