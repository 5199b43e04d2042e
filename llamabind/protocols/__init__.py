"""Translates each provider's requests into engine calls, with no I/O. The server and `batch` share it."""

from collections.abc import Callable
from typing import Any

from llamabind.protocols.answers import dumps
from llamabind.protocols.anthropic import anthropic_tables, messages_input
from llamabind.protocols.engine_call import EngineCall
from llamabind.protocols.fields import Fields
from llamabind.protocols.ollama import ollama_input, ollama_output, ollama_tables
from llamabind.protocols.openai import choices_input, openai_tables, responses_input
from llamabind.protocols.rules import Table, apply_rules, with_foreign_fields_refused

ROUTES: dict[str, tuple[Table, Callable[[Fields], EngineCall]]] = {
    "/v1/chat/completions": (openai_tables.CHAT, choices_input.chat),
    "/v1/completions": (openai_tables.COMPLETIONS, choices_input.completions),
    "/v1/responses": (openai_tables.RESPONSES, responses_input.read),
    "/v1/messages": (anthropic_tables.MESSAGES, messages_input.read),
    "/v1/messages/count_tokens": (anthropic_tables.MESSAGES, messages_input.read_for_counting),
}
_TABLES = with_foreign_fields_refused({route: table for route, (table, _) in ROUTES.items()})
_OLLAMA_READERS = {"/api/chat": ollama_input.chat, "/api/generate": ollama_input.generate}


def _ollama_tables() -> dict[str, Table]:
    """Ollama's routes refuse the other routes' fields, but those only report Ollama's as not applied."""
    own = {"/api/chat": ollama_tables.CHAT, "/api/generate": ollama_tables.GENERATE}
    tables = with_foreign_fields_refused(_TABLES | own | {"options": ollama_tables.OPTIONS})
    return {route: tables[route] | {"options": tables["options"]} for route in own}


_TABLES |= _ollama_tables()


def read(route: str, body: dict[str, Any]) -> EngineCall:
    """Translate a request into an engine call. Raise `Problem` if it needs something unsupported."""
    body, not_applied = apply_rules(body, _TABLES[route])
    fields = Fields(body)
    call = (_OLLAMA_READERS.get(route) or ROUTES[route][1])(fields)
    call.not_applied[:0] = not_applied
    call.stream = fields.take("stream", bool, route in _OLLAMA_READERS)
    return call


def stream_type(route: str) -> str:
    return "application/x-ndjson" if route.startswith("/api/") else "text/event-stream"


def keep_alive(route: str, body: dict[str, Any]) -> str:
    """What to send while this request's stream is silent. It is empty if there will be no stream."""
    if route in _OLLAMA_READERS and body.get("stream") in (None, True):
        # JSON has no comments, so this is a line that adds no text.
        return f"{dumps(ollama_output.line(route == '/api/chat', str(body.get('model'))[:256]))}\n"
    is_stream = (
        route in ROUTES and not route.endswith("/count_tokens") and body.get("stream") is True
    )
    return ": keep-alive\n\n" if is_stream else ""
