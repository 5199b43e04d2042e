"""`llamabind.estimate`: how much memory a model and a context would need."""

from dataclasses import dataclass, field

from llamabind.backend import defaults, memory_estimate
from llamabind.backend.placement import Placement
from llamabind.backend.settings import KVType, Settings
from llamabind.files import ollama
from llamabind.files.progress import ProgressOption
from llamabind.files.source import Source, locate
from llamabind.files.zero_sizes import refuse_zero_sizes


@dataclass(frozen=True)
class Estimate:
    """Memory use in bytes. The fields are totals, and `devices` has the figures for each device."""

    weights: int
    kv_cache: int
    compute: int
    devices: dict[str, "Estimate"] = field(default_factory=dict)

    @property
    def total(self) -> int:
        """The sum of `weights`, `kv_cache` and `compute`."""
        return self.weights + self.kv_cache + self.compute


def estimate(
    source: Source,
    *,
    n_ctx: int | None = None,
    n_seq: int = 1,
    kv_type: KVType = "f16",
    flash_attention: bool | None = None,
    device: str = "auto",
    gpu_layers: int | None = None,
    revision: str | None = None,
    progress: ProgressOption = None,
) -> Estimate:
    """Estimate the memory that a `Model` and one context would allocate, without loading the weights.

    `source`, `device`, `gpu_layers`, `revision` and `progress` are as for `Model`. `n_ctx`, `n_seq`,
    `kv_type` and `flash_attention` are as for `Model.context`.
    """
    settings = Settings(n_ctx, n_seq, kv_type=kv_type, flash_attention=flash_attention)
    placement = Placement(device, gpu_layers)
    headers = locate(source, revision, progress).headers(progress)
    refuse_zero_sizes(headers)
    placement.free_memory()  # raises if a GPU is busy, as loading would
    defaults.place(headers, placement, defaults.Demand(settings), lambda: None)
    params = settings.params(settings.n_ctx or memory_estimate.default_n_ctx(headers[0]))
    with ollama.explaining(headers[0]):
        places = memory_estimate.measure(headers, placement, params)
    devices = {
        name: Estimate(use.weights, use.kv_cache, use.compute) for name, use in places.items()
    }
    weights, kv_cache, compute = map(sum, zip(*places.values(), strict=True))
    return Estimate(weights, kv_cache, compute, devices)
