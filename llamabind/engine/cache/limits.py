"""The engine's options for the RAM and disk tiers of the prefix cache."""

from pathlib import Path
from typing import NamedTuple

from llamabind import checks
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.engine.cache import folder
from llamabind.engine.cache.disk import DiskTier
from llamabind.engine.cache.ram import RamTier, default_limit
from llamabind.errors import InvalidInputError


class TierLimits(NamedTuple):
    """`cache_ram`, `cache_dir` and `cache_disk`."""

    ram: int | None
    folder: Path | None
    disk: int

    @classmethod
    def checked(cls, in_ram: object, path: object, on_disk: object) -> "TierLimits":
        if path is None and on_disk is not None:
            raise InvalidInputError("cache_disk limits the size of cache_dir. Give cache_dir too.")
        return cls(
            None if in_ram is None else size("cache_ram", in_ram),
            None if path is None else checks.path("cache_dir", path),
            folder.DEFAULT_LIMIT if on_disk is None else size("cache_disk", on_disk),
        )

    def open(self, weights: Weights, settings: Settings) -> tuple[RamTier, DiskTier | None]:
        """Call this after the model and its KV cache are allocated, since it measures free memory."""
        in_ram = RamTier(default_limit() if self.ram is None else self.ram)
        if self.folder is None:
            return in_ram, None
        return in_ram, DiskTier(folder.PrefixFolder(self.folder, self.disk, weights, settings))


def size(name: str, value: object) -> int:
    """Check a number of bytes. A whole float such as 4e9 is accepted."""
    return checks.integer(name, checks.whole(value), 0, 2**62)
