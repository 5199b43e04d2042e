"""Loading for the classes that take either a `Model` or the source of one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from llamabind.backend.defaults import Demand
from llamabind.backend.placement import SplitMode
from llamabind.backend.weights import Weights
from llamabind.core.model import Model
from llamabind.files.progress import ProgressOption
from llamabind.files.source import Source
from llamabind.runtime.lifetime import Lifetime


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
    progress: ProgressOption
    mmap: bool | None
    mlock: bool
    split_mode: SplitMode
    tensor_split: Sequence[float] | None
    cpu_experts: bool | int
    mtp: bool


class Loaded(NamedTuple):
    """A loaded model, with a lifetime for the object that is built on it."""

    model: Model
    weights: Weights
    model_life: Lifetime
    life: Lifetime  # closing it closes the model too, unless the caller supplied the model


def load_for(
    what: str, given: Model | Source, load: LoadOptions, demand: Demand | None = None
) -> Loaded:
    """Load the model, unless `given` is one already. `what` is the class name for error messages."""
    if not isinstance(given, Model):
        model = Model._for(demand or Demand(), given, **load)
    elif load:
        raise TypeError(
            f"Unexpected keyword argument {next(iter(load))!r}: the Model is already loaded."
        )
    else:
        model = given
    life = Lifetime(what, model._life, owns_parent=model is not given)
    return Loaded(model, model._weights, model._life, life)
