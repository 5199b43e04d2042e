"""`llamabind.estimate`."""

from dataclasses import dataclass, field

from llamabind.backend.placement import Placement
from llamabind.backend.settings import KVType, Settings, default_n_ctx, fit, measure
from llamabind.files.head_counts import refuse_headless
from llamabind.files.header import read_model
from llamabind.files.progress import check as check_progress
from llamabind.files.source import Source, locate


@dataclass(frozen=True)
class Estimate:
    """Bytes of memory, in all and in `devices` for each device."""

    weights: int
    kv_cache: int
    compute: int
    devices: dict[str, "Estimate"] = field(default_factory=dict)

    @property
    def total(self) -> int:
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
    progress: bool | None = None,
) -> Estimate:
    """What `Model` and one context with these options would allocate. Reads no weights."""
    settings = Settings(n_ctx, n_seq, kv_type=kv_type, flash_attention=flash_attention)
    placement = Placement(device, gpu_layers)
    headers = read_model(locate(source, revision, check_progress(progress)).path(progress))
    refuse_headless(headers)
    fit(headers, placement)
    places = measure(
        headers, placement, settings.params(settings.n_ctx or default_n_ctx(headers[0]))
    )
    weights, kv_cache, compute = map(sum, zip(*places.values(), strict=True))
    devices = {name: Estimate(sizes[0], sizes[1], sizes[2]) for name, sizes in places.items()}
    return Estimate(weights, kv_cache, compute, devices)
