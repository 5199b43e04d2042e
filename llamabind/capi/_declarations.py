"""Find the cffi module that the build generated."""

import importlib
import importlib.util
import json
from pathlib import Path
from types import ModuleType

from llamabind.errors import BackendError

_NAME = "llamabind.capi._ffi"
_CHECKOUT = Path(__file__).parents[2]


def find() -> ModuleType:
    try:
        return importlib.import_module(_NAME)
    except ModuleNotFoundError as error:
        if error.name != _NAME:
            raise
    return _from_installed_package()


def _from_installed_package() -> ModuleType:
    """When Python starts in a checkout, it imports the unbuilt source, even after `pip install .`."""
    from importlib import metadata  # slow to import, and rarely needed

    for installed in metadata.distributions(name="llamabind"):
        capi = Path(str(installed.locate_file("llamabind/capi")))
        spec = importlib.util.spec_from_file_location(_NAME, capi / "_ffi.py")
        if spec and spec.loader and _was_built_from_the_checkout(capi / "native"):
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise BackendError(
        f"The llamabind in {_CHECKOUT} is a source tree, and no build of this version is "
        "installed. Run `pip install .` there."
    )


def _was_built_from_the_checkout(folder: Path) -> bool:
    try:
        built_pin = json.loads((folder / "build.json").read_bytes())["pin"]
        pin = json.loads((_CHECKOUT / "cmake/pin.json").read_bytes())["commit"]
        built_header = (folder / "include/llamabind.h").read_text("utf-8")
        header = (_CHECKOUT / "native/llamabind.h").read_text("utf-8")
    except OSError:
        return False
    return (built_pin, built_header) == (pin, header)
