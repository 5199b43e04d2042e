"""A span for each request, by OpenTelemetry's conventions for GenAI. No text of a prompt or an answer goes into it."""

import logging
from typing import Any

from llamabind.engine.replies.reply import Reply
from llamabind.engine.requests.request import Request
from llamabind.errors import CancelledError

_OPERATIONS = {"chat": "chat", "generate": "text_completion", "score": "score"}


def follow(tracer: Any, model: str, request: Request, reply: Reply) -> None:
    """Start a span, as a child of the calling thread's, and end it when the request ends."""
    if request.kind not in _OPERATIONS:
        return
    operation, options = _OPERATIONS[request.kind], request.options
    asked = {
        "model": model,
        "max_tokens": options.max_tokens,
        "seed": options.seed % 2**63,
        **options.sampling,
    }
    attributes = {
        f"gen_ai.request.{name}": value for name, value in asked.items() if value is not None
    }
    attributes |= {"gen_ai.operation.name": operation, "gen_ai.provider.name": "llamabind"}
    span = tracer.start_span(f"{operation} {model}", attributes=attributes)

    def end() -> None:
        from opentelemetry.trace import StatusCode

        usage, reason = reply.usage_so_far(), reply.ending.get("finish_reason", "error")
        try:
            span.set_attribute("gen_ai.response.model", model)
            span.set_attribute("gen_ai.response.finish_reasons", [reason])
            span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
            if reply.error and not isinstance(reply.error, CancelledError):
                # Its message is left out, since that may quote the prompt.
                span.set_attribute("error.type", type(reply.error).__name__)
                span.set_status(StatusCode.ERROR)
            span.end()
        except Exception:  # this may be the engine's own thread
            logging.getLogger("llamabind").exception("A span could not be ended")

    reply.watch(end)
