"""Run GGUF language models inside a Python process through llama.cpp.

Public are the names in `__all__`, and the modules `capi`, `samplers` and `testing`. The rest is private.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from llamabind.errors import (
    AnswerError,
    BackendError,
    BusyError,
    CancelledError,
    ClosedError,
    ContextOverflowError,
    DeadlineError,
    Error,
    ForkError,
    InvalidInputError,
    ModelLoadError,
    NativeError,
    OverloadedError,
    ToolError,
    WorkerCrashedError,
)

__version__ = "0.1.0"

# Imported on first use, so that `import llamabind` loads neither numpy nor a native library.
_EXPORTS = {
    "backend.settings": ["RopeScaling"],
    "chat.tools.mcp": ["mcp_tools"],
    "chat.tools.run_tools": ["arun_tools", "run_tools"],
    "core.batch": ["Batch"],
    "core.context": ["Context"],
    "core.estimates": ["Estimate", "estimate"],
    "core.model": ["Model"],
    "core.sampler": ["Sampler"],
    "embed.classifier": ["Classifier"],
    "embed.embedder": ["Embedder"],
    "embed.reranker": ["Reranker"],
    "engine.engine": ["Engine"],
    "engine.isolation.engine": ["IsolatedEngine"],
    "engine.replies.generation": ["Generation"],
    "engine.replies.results": [
        "Chunk",
        "Logprob",
        "Result",
        "Stats",
        "TemplateInfo",
        "Timings",
        "Usage",
    ],
    "chat.tools.calls": ["ToolCall", "ToolCallDelta"],
    "files.export": ["convert"],
    "files.inspection": ["ModelInfo", "inspect"],
    "files.progress": ["Progress"],
    "runtime.devices": ["Device", "devices"],
}
_HOMES = {name: f"llamabind.{home}" for home, names in _EXPORTS.items() for name in names}

if _typing.TYPE_CHECKING:
    from llamabind.backend.settings import RopeScaling
    from llamabind.chat.tools.calls import ToolCall, ToolCallDelta
    from llamabind.chat.tools.mcp import mcp_tools
    from llamabind.chat.tools.run_tools import arun_tools, run_tools
    from llamabind.core.batch import Batch
    from llamabind.core.context import Context
    from llamabind.core.estimates import Estimate, estimate
    from llamabind.core.model import Model
    from llamabind.core.sampler import Sampler
    from llamabind.embed.classifier import Classifier
    from llamabind.embed.embedder import Embedder
    from llamabind.embed.reranker import Reranker
    from llamabind.engine.engine import Engine
    from llamabind.engine.isolation.engine import IsolatedEngine
    from llamabind.engine.replies.generation import Generation
    from llamabind.engine.replies.results import (
        Chunk,
        Logprob,
        Result,
        Stats,
        TemplateInfo,
        Timings,
        Usage,
    )
    from llamabind.files.export import convert
    from llamabind.files.inspection import ModelInfo, inspect
    from llamabind.files.progress import Progress
    from llamabind.runtime.devices import Device, devices
else:

    def __getattr__(name: str) -> object:
        if name in ("capi", "samplers", "testing"):
            return _importlib.import_module(f"llamabind.{name}")
        if name not in _HOMES:
            from llamabind.keyword_hints import no_attribute

            raise no_attribute("module 'llamabind'", "llamabind", name)
        _importlib.import_module(_HOMES[name])
        _publish()
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "capi", "samplers", "testing"]


__all__ = [
    "AnswerError",
    "BackendError",
    "Batch",
    "BusyError",
    "CancelledError",
    "Chunk",
    "Classifier",
    "ClosedError",
    "Context",
    "ContextOverflowError",
    "DeadlineError",
    "Device",
    "Embedder",
    "Engine",
    "Error",
    "Estimate",
    "ForkError",
    "Generation",
    "InvalidInputError",
    "IsolatedEngine",
    "Logprob",
    "Model",
    "ModelInfo",
    "ModelLoadError",
    "NativeError",
    "OverloadedError",
    "Progress",
    "Reranker",
    "Result",
    "RopeScaling",
    "Sampler",
    "Stats",
    "TemplateInfo",
    "Timings",
    "ToolCall",
    "ToolCallDelta",
    "ToolError",
    "Usage",
    "WorkerCrashedError",
    "arun_tools",
    "convert",
    "devices",
    "estimate",
    "inspect",
    "mcp_tools",
    "run_tools",
]


def _publish() -> None:
    """Give every export that is loaded its public name, which tracebacks and pickles then use."""
    for name in __all__:
        if export := getattr(_sys.modules.get(_HOMES.get(name, "llamabind.errors")), name, None):
            export.__module__ = __name__
            globals()[name] = export


_publish()
