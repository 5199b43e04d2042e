"""An engine's options for the tiers."""

from pathlib import Path
from typing import NamedTuple

from llamabind import checks
from llamabind.backend.settings import Settings
from llamabind.backend.weights import Weights
from llamabind.engine.cache import folder
from llamabind.engine.cache.disk import Disk
from llamabind.engine.cache.ram import Ram, default_limit
from llamabind.errors import InvalidInputError


class TierLimits(NamedTuple):
    """`cache_ram`, `cache_dir` and `cache_disk`."""

    ram: int | None
    folder: Path | None
    disk: int

    @classmethod
    def checked(cls, in_ram: object, path: object, on_disk: object) -> "TierLimits":
        if path is None and on_disk is not None:
            raise InvalidInputError("cache_disk bounds the folder cache_dir. Give that too.")
        return cls(
            None if in_ram is None else size("cache_ram", in_ram),
            None if path is None else checks.path("cache_dir", path),
            folder.DEFAULT_LIMIT if on_disk is None else size("cache_disk", on_disk),
        )

    def open(self, weights: Weights, settings: Settings) -> tuple[Ram, Disk | None]:
        """Call it once the model and its pool have their memory."""
        in_ram = Ram(default_limit() if self.ram is None else self.ram)
        if self.folder is None:
            return in_ram, None
        return in_ram, Disk(folder.PrefixFolder(self.folder, self.disk, weights, settings))


def size(name: str, value: object) -> int:
    """A number of bytes, which people also write as 4e9."""
    return checks.integer(name, checks.whole(value), 0, 2**62)
