"""Runs one of llama.cpp's conversion scripts, with no way to a repository's own code.

Usage: python upstream_main.py SCRIPT ARGUMENT... Several of the scripts pass `trust_remote_code=True`.
"""

import functools
import importlib
import os
import runpy
import sys
from typing import Any


def _distrusting(load: Any, *arguments: Any, **options: Any) -> Any:
    return load(*arguments, **options | {"trust_remote_code": False})


def _refuse(*arguments: Any, **options: Any) -> None:
    raise RuntimeError("This model needs code from its repository, which llamabind never runs.")


def main() -> None:
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(sys.argv[0])  # in place of this file's folder
    transformers = importlib.import_module("transformers")
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer):
        kind.from_pretrained = functools.partial(_distrusting, kind.from_pretrained)
    loader: Any = importlib.import_module("transformers.dynamic_module_utils")
    loader.get_cached_module_file = loader.get_class_in_module = _refuse
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
