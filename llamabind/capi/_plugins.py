"""The packages that each add a GPU backend, such as llamabind-cuda."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

GROUP = "llamabind.backends"  # each entry point names the package that holds the module
BACKENDS = ("cuda", "vulkan")


class Plugin(NamedTuple):
    """An installed plug-in. With a `refusal`, its module must not be opened."""

    folder: Path
    build: dict[str, str]
    refusal: str | None = None


def install_command(backend: str) -> str:
    return f'pip install "llamabind[{backend}]"'


def find(backend: str, ours: Mapping[str, str]) -> Plugin | None:
    """The installed plug-in for a backend, if there is one.

    ggml's interface to its backends is private, so the plug-in must come from our llama.cpp commit.
    """
    from importlib import metadata  # slow to import, and not needed on the CPU

    entry = next(iter(metadata.entry_points(group=GROUP, name=backend)), None)
    if entry is None:
        return None
    name = f"the plug-in llamabind-{backend}"
    try:
        folder = Path(entry.load().__path__[0])
        build = dict(json.loads((folder / "build.json").read_bytes()))
    except (ImportError, OSError, ValueError, TypeError) as error:
        return Plugin(
            Path(), {}, f"{name} is damaged ({error}). Uninstall it and install it again."
        )
    if _llama_cpp(build) == _llama_cpp(ours):
        return Plugin(folder, build)
    fix = f"Run `{install_command(backend)}` for the plug-in of this version"
    if ours.get("source") or build.get("source"):
        fix = f"Build both with the same LLAMABIND_LLAMA_CPP: `pip install . ./plugins/{backend}`"
    refusal = (
        f"{name} was built from llama.cpp {_llama_cpp(build)}, and llamabind from "
        f"{_llama_cpp(ours)}. {fix}."
    )
    return Plugin(folder, build, refusal)


def _llama_cpp(build: Mapping[str, str]) -> str | None:
    return build.get("source") or build.get("pin")
