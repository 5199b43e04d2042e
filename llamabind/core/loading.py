"""For classes that take either a `Model` or the source of one."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from llamabind.backend.placement import SplitMode
from llamabind.core.model import Model
from llamabind.files.source import Source


class LoadOptions(TypedDict, total=False):
    """The keywords of `Model`."""

    device: str
    gpu_layers: int | None
    revision: str | None
    sha256: str | Sequence[str] | None
    vocab_only: bool
    projector: Source | None
    adapters: Mapping[str, Source] | None
    rpc: Sequence[str]
    progress: bool | None
    mmap: bool | None
    mlock: bool
    split_mode: SplitMode
    tensor_split: Sequence[float] | None
    cpu_experts: bool | int
    mtp: bool


def model_for(given: Model | Source, load: LoadOptions) -> tuple[Model, bool]:
    """The model, and whether the caller now owns it."""
    if not isinstance(given, Model):
        return Model(given, **load), True
    if load:
        raise TypeError(
            f"Unexpected keyword argument {next(iter(load))!r}: the Model is already loaded."
        )
    return given, False
