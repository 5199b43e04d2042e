"""Reading a transformers checkpoint: its JSON files, and its tensors a block at a time."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamabind.capi import _loader
from llamabind.errors import ModelLoadError
from llamabind.files.header import SHARD, refuse_placeholder
from llamabind.files.repository import ModelFolder

MAX_JSON_BYTES = 100 << 20
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class UnknownToConverterError(ModelLoadError):
    """Our converter does not know this architecture or tokenizer, but llama.cpp's scripts might."""


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self, start: int, count: int) -> NDArray[np.float32]:
        """`count` values of the flattened tensor."""
        stored = np.dtype(_STORED_AS[self.dtype])
        values = np.fromfile(self.path, stored, count, offset=self.offset + start * stored.itemsize)
        if self.dtype == "BF16":
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32)

    def rows(self, start: int, stop: int) -> "StoredTensor":
        if not 0 <= start < stop <= self.shape[0]:
            raise ValueError(f"a tensor of {self.shape[0]} rows lacks rows {start} to {stop}")
        row_bytes = math.prod(self.shape[1:]) * np.dtype(_STORED_AS[self.dtype]).itemsize
        shape = (stop - start, *self.shape[1:])
        return StoredTensor(self.path, self.offset + start * row_bytes, self.dtype, shape)


class Checkpoint:
    """A model as transformers saves it."""

    def __init__(self, repository: ModelFolder, weights: list[str]) -> None:
        self.repository, self._weights = repository, weights
        self.config: dict[str, Any] = self.json("config.json")
        self.architecture = str((self.config.get("architectures") or ["not stated"])[0])

    def unsupported(self, why: str) -> ModelLoadError:
        return ModelLoadError(self._refusal(why))

    def unknown(self, why: str) -> UnknownToConverterError:
        return UnknownToConverterError(self._refusal(why))

    def _refusal(self, why: str) -> str:
        if self._is_unknown_to_llama_cpp():
            return (
                f"{self.repository.name} cannot be loaded: its architecture, {self.architecture}, "
                "is not supported by this release's llama.cpp. Use another model."
            )
        name = Path(self.repository.name).name
        return (
            f"{self.repository.name} cannot be converted: {why}. Look for a GGUF of it at "
            f"https://huggingface.co/models?library=gguf&search={name}."
        )

    def _is_unknown_to_llama_cpp(self) -> bool:
        """llama.cpp's conversion scripts name every family that it runs, though not with every head."""
        if not self.config.get("architectures"):
            return False
        parts = [self.config, *(part for part in self.config.values() if isinstance(part, dict))]
        names = [str(name) for part in parts for name in part.get("architectures") or ()]
        families = (re.split(r"For[A-Z]|(?:LMHead)?Model", name)[0] or name for name in names)
        known = re.compile(rf'"({"|".join(map(re.escape, families))})(For[A-Z]|(LMHead)?Model|")')
        scripts = list(_loader.folder().glob("scripts/conversion/*.py"))
        return bool(scripts) and not any(known.search(file.read_text("utf-8")) for file in scripts)

    def text(self, name: str) -> str | None:
        if name not in self.repository.files:
            return None
        path = self.repository.fetch(name)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelLoadError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MiB.")
        data = path.read_bytes()
        refuse_placeholder(path, data)
        return data.decode(json.detect_encoding(data))

    def json(self, name: str) -> Any:
        """A JSON file's content, or an empty dict if there is no such file."""
        try:
            return json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise ModelLoadError(
                f"{name} of {self.repository.name} is not JSON: {error}."
            ) from None

    def tensors(self) -> dict[str, StoredTensor]:
        if "quantization_config" in self.config:
            raise self.unsupported("its weights are already quantized")
        shard = SHARD.fullmatch(self._weights[0].replace(".safetensors", ".gguf"))
        if shard and int(shard[3]) != len(self._weights):
            raise ModelLoadError(
                f"A shard is missing: {self.repository.name} has {len(self._weights)} safetensors "
                f"files of {int(shard[3])}. Download the rest."
            )
        files = [self.repository.fetch(name) for name in self._weights]
        return {name: tensor for path in files for name, tensor in self._index(path).items()}

    def _index(self, path: Path) -> dict[str, StoredTensor]:
        from huggingface_hub import constants, errors, parse_local_safetensors_file_metadata

        damaged = ModelLoadError(f"{path} is truncated or damaged. Download it again.")
        with path.open("rb") as file:
            refuse_placeholder(path, file.peek(32))
            data = 8 + int.from_bytes(file.read(8), "little")  # where the header ends
        if (limit := constants.SAFETENSORS_MAX_HEADER_LENGTH) < data - 8 < path.stat().st_size:
            raise ModelLoadError(
                f"The header of {path} is larger than the limit of {limit // 10**6} MB. "
                "Save the checkpoint in smaller shards."
            )
        try:
            entries = parse_local_safetensors_file_metadata(path).tensors
        except errors.SafetensorsParsingError as error:
            raise damaged from error
        tensors, size = {}, path.stat().st_size
        for name, entry in entries.items():
            dtype, shape, (start, end) = entry.dtype, entry.shape, entry.data_offsets
            if name.endswith(("position_ids", "inv_freq")):  # buffers, not weights
                continue
            if dtype not in _STORED_AS:
                raise self.unsupported(f"{name} has type {dtype}")
            expected = math.prod(shape) * np.dtype(_STORED_AS[dtype]).itemsize
            if min(shape) < 1 or start < 0 or end - start != expected or data + end > size:
                raise damaged
            tensors[name] = StoredTensor(path, data + start, dtype, tuple(shape))
        return tensors
