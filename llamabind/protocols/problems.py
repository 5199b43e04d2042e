"""Errors as HTTP statuses, in the shape of each protocol."""

import json
import logging
import re
from collections.abc import Container
from typing import Any

import llamabind as lb
from llamabind.errors import DeviceLostError, PromptTooLongError

_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# The end of a path, since a service may mount the app anywhere, even under /api.
_OLLAMA_PATH = re.compile(
    r"/api/(chat|generate|embed|embeddings|show|tags|ps|version"
    r"|pull|push|create|copy|delete|blobs/[^/]*)$"
)


class Problem(Exception):
    """An error with its HTTP status and the message for the client."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def headers(self) -> dict[str, str]:
        return {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            503: {"Retry-After": "1"},
        }.get(self.status, {})

    def body_for(self, path: str, headers: Container[str] = ()) -> dict[str, Any]:
        """Return the error body in the format that this request's client expects."""
        if _OLLAMA_PATH.search(path):
            return {"error": str(self)}
        return self._body(path.startswith("/v1/messages") or "anthropic-version" in headers)

    def _body(self, anthropic: bool) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        if anthropic:
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def event(self, route: str, number: int) -> str:
        """Return the error as the last event of a stream."""
        if route.startswith("/api/"):
            return f"{json.dumps(self.body_for(route))}\n"
        if route == "/v1/messages":
            return f"event: error\ndata: {json.dumps(self._body(True))}\n\n"
        body = self._body(False)
        if route != "/v1/responses":
            return f"data: {json.dumps(body)}\n\n"
        # This is the Responses error event, plus the "error" key that makes OpenAI's SDK raise.
        body |= body["error"] | {"type": "error", "sequence_number": number}
        return f"event: error\ndata: {json.dumps(body)}\n\n"


def _overflow(error: lb.ContextOverflowError, route: str) -> str:
    """Report an overflow in the provider's own wording, so that agents know to compact their history."""
    if not isinstance(error, PromptTooLongError):
        return str(error).replace("pass truncate=True", 'send "truncate": true')
    if route.startswith("/v1/messages"):
        return (
            f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. Counting stopped "
            "at the overflow, and the answer needs room too. Send fewer or shorter messages."
        )
    option = {
        "/v1/responses": ', or send "truncation": "auto"',
        "/api/chat": ', or send "truncate": true',
    }.get(route, "")
    return (
        f"This model's maximum context length is {error.limit} tokens, including the answer. "
        f"The prompt has at least {error.tokens}. Shorten it{option}."
    )


def from_error(error: BaseException, request_id: str, route: str) -> Problem:
    if isinstance(error, Problem):
        return error
    if isinstance(error, lb.AnswerError):  # it quotes only what the client would have got
        return Problem(500, str(error), "invalid_answer")
    if isinstance(error, lb.ContextOverflowError):
        return Problem(400, _overflow(error, route), "context_length_exceeded")
    if isinstance(error, lb.InvalidInputError):
        return Problem(400, str(error))
    if isinstance(error, lb.OverloadedError):
        return Problem(429, str(error), "overloaded")
    # Other errors can name paths and quote logs, which only the operator should see.
    logging.getLogger("llamabind.server").error("Request %s failed", request_id, exc_info=error)
    is_temporary = isinstance(error, lb.WorkerCrashedError | lb.ClosedError | DeviceLostError)
    return Problem(
        503 if is_temporary else 500,
        f"The model failed ({type(error).__name__}). The server's log has the reason.",
    )
