"""OpenAI's and Anthropic's requests as calls of the engine, with no I/O. The server and `batch` share it."""

from collections.abc import Callable
from typing import Any

from llamabind.protocols.anthropic import anthropic_tables, messages_input
from llamabind.protocols.engine_call import EngineCall
from llamabind.protocols.fields import Fields
from llamabind.protocols.openai import choices_input, openai_tables, responses_input
from llamabind.protocols.rules import Table, sift, with_foreign_fields_refused

ROUTES: dict[str, tuple[Table, Callable[[Fields], EngineCall]]] = {
    "/v1/chat/completions": (openai_tables.CHAT, choices_input.chat),
    "/v1/completions": (openai_tables.COMPLETIONS, choices_input.completions),
    "/v1/responses": (openai_tables.RESPONSES, responses_input.read),
    "/v1/messages": (anthropic_tables.MESSAGES, messages_input.read),
    "/v1/messages/count_tokens": (anthropic_tables.MESSAGES, messages_input.read_for_counting),
}
_TABLES = with_foreign_fields_refused({route: table for route, (table, _) in ROUTES.items()})


def read(route: str, body: dict[str, Any]) -> EngineCall:
    """What a request asks of the engine. Raises `Problem` for what cannot be honoured."""
    body, not_applied = sift(body, _TABLES[route])
    fields = Fields(body)
    call = ROUTES[route][1](fields)
    call.not_applied[:0] = not_applied
    call.stream = fields.take("stream", bool, False)
    return call
