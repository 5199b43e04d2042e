"""Every error that llamabind raises on purpose."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamabind.engine.replies.results import Result


class Error(Exception):
    """The base of llamabind's errors. One that ends a generation has what it wrote in `partial`."""

    partial: "Result" = None  # type: ignore[assignment]  # None for any other


class InvalidInputError(Error, ValueError):
    """An argument cannot be honoured. The object it was given to is still usable."""


class WrongTypeError(InvalidInputError, TypeError):
    """An argument of the wrong type, which callers may catch as either of its bases."""


class ContextOverflowError(InvalidInputError):
    """The tokens do not fit in the context."""


class PromptTooLongError(ContextOverflowError):
    """The prompt leaves no room for an answer. It has at least `tokens`, and `limit` fit."""

    tokens = limit = 0


class ClosedError(Error):
    """The object, or the model it was built on, has been closed."""


class BusyError(Error):
    """The context or sampler is being used by someone else."""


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
    """The process of an `IsolatedEngine` died. The next request starts another."""


class NativeError(Error):
    """llama.cpp failed while it was computing."""


class OutOfMemoryError(BackendError):
    """A step could not allocate its buffers. A later one may."""


class DeviceLostError(BackendError):
    """A GPU failed while it was computing, and its context cannot run again."""


class ToolError(Error):
    """Raise this in a tool to show its text to the model. The text of other exceptions is only logged."""


class AnswerError(Error):
    """The model's answer broke its schema or its format. `partial` is what it wrote."""


class InvalidAnswerError(AnswerError):
    """An answer or a call that its schema or type refuses."""


class MalformedAnswerError(AnswerError):
    """A reply that is not in the model's own format."""
