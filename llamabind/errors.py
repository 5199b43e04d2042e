"""llamabind's exceptions. docs/errors.md describes the public ones."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamabind.engine.replies.results import Result


class Error(Exception):
    """The base of llamabind's errors. If one ends a generation, `partial` is the result so far."""

    partial: "Result" = None  # type: ignore[assignment]  # None outside a generation


class InvalidInputError(Error, ValueError):
    """An argument is invalid or unsupported. The object that it was passed to is still usable."""


class WrongTypeError(InvalidInputError, TypeError):
    """An argument of the wrong type, which callers may catch as either of its bases."""


class ContextOverflowError(InvalidInputError):
    """The input has more tokens than the context can hold, or than the model accepts."""


class PromptTooLongError(ContextOverflowError):
    """The prompt leaves no room for an answer. It has at least `tokens` tokens, and the maximum is `limit`."""

    tokens = limit = 0


class ClosedError(Error):
    """The object, or the model it was built on, has been closed."""


class BusyError(Error):
    """Another thread is using the context or sampler, or the call would deadlock."""


class ForkError(Error):
    """The object was made before a fork, and cannot work in the child."""


class ModelLoadError(Error):
    """A model could not be found, downloaded, converted or read."""


class BackendError(Error):
    """The native libraries did not load, a device is missing or failed, or memory ran out."""


class OverloadedError(Error):
    """The engine's queue is full. Try again later."""


class CancelledError(Error):
    """The generation was stopped by its caller. `partial` is what it had produced."""


class DeadlineError(Error, TimeoutError):
    """The generation ran past its `timeout`. `partial` is what it had produced."""


class WorkerCrashedError(Error):
    """The worker process of an `IsolatedEngine` died. The next request starts a new one."""


class NativeError(Error):
    """llama.cpp failed while it was computing."""


class OutOfMemoryError(BackendError):
    """A step could not allocate its buffers. A later step may succeed."""


class DeviceLostError(BackendError):
    """A GPU failed while it was computing, and its context cannot run again."""


class ToolError(Error):
    """Raise this in a tool to show its text to the model. The text of other exceptions is only logged."""


class AnswerError(Error):
    """The model's answer does not match its schema or format. `partial` is what it wrote."""


class InvalidAnswerError(AnswerError):
    """An answer or a tool call failed validation against its schema or type."""


class MalformedAnswerError(AnswerError):
    """A reply could not be parsed in the format of the model's chat template."""
