"""Run GGUF language models inside a Python process through llama.cpp.

Public are the names in `__all__`, and the modules `capi`, `samplers` and `testing`. The rest is private.
"""

import importlib as _importlib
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
_HOMES = {
    "Batch": "core.batch",
    "Chunk": "engine.replies.results",
    "Context": "core.context",
    "Device": "runtime.devices",
    "Embedder": "embed.embedder",
    "Engine": "engine.engine",
    "Estimate": "core.estimates",
    "Generation": "engine.replies.generation",
    "IsolatedEngine": "engine.isolation.engine",
    "Logprob": "engine.replies.results",
    "Model": "core.model",
    "ModelInfo": "files.inspection",
    "Reranker": "embed.reranker",
    "Classifier": "embed.classifier",
    "Result": "engine.replies.results",
    "RopeScaling": "backend.settings",
    "Sampler": "core.sampler",
    "Stats": "engine.replies.results",
    "Timings": "engine.replies.results",
    "ToolCall": "engine.replies.results",
    "ToolCallDelta": "engine.replies.results",
    "Usage": "engine.replies.results",
    "arun_tools": "chat.tools.run_tools",
    "convert": "files.export",
    "devices": "runtime.devices",
    "estimate": "core.estimates",
    "inspect": "files.inspection",
    "mcp_tools": "chat.tools.mcp",
    "run_tools": "chat.tools.run_tools",
}

if _typing.TYPE_CHECKING:
    from llamabind.backend.settings import RopeScaling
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
        Timings,
        ToolCall,
        ToolCallDelta,
        Usage,
    )
    from llamabind.files.export import convert
    from llamabind.files.inspection import ModelInfo, inspect
    from llamabind.runtime.devices import Device, devices
else:

    def __getattr__(name: str) -> object:
        if name in ("capi", "samplers", "testing"):
            return _importlib.import_module(f"llamabind.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'llamabind' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"llamabind.{_HOMES[name]}"), name)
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
    "Reranker",
    "Result",
    "RopeScaling",
    "Sampler",
    "Stats",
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
