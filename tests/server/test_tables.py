"""The SDKs judge our tables of request fields."""

import typing

import pytest
import typing_extensions as te
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_message_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from llamabind.protocols.anthropic import anthropic_tables
from llamabind.protocols.openai import openai_tables
from llamabind.protocols.rules import APPLIED, Kinds


def objects(hint):
    if te.is_typeddict(hint):
        yield hint
    for argument in te.get_args(hint):
        yield from objects(argument)


def literals(hint):
    if te.get_origin(hint) in (te.Literal, typing.Literal):
        return list(te.get_args(hint))
    return [value for argument in te.get_args(hint) for value in literals(argument)]


def unplaced(request_type, rule, path=""):
    """The fields that have no rule. A rule for a whole value covers all within it."""
    hints = te.get_type_hints(request_type, include_extras=True)
    if isinstance(rule, Kinds):
        for kind in literals(hints.get("type")) or [rule.default]:
            own = rule.rule_for(kind)
            if own is None and rule.unknown is not APPLIED:
                yield f"{path}:{kind}"
            elif isinstance(own, dict):
                yield from unplaced(request_type, {"type": None, **own}, f"{path}:{kind}")
    elif isinstance(rule, dict):
        for name, hint in hints.items():
            if name not in rule:
                yield f"{path}.{name}"
            for inner in objects(hint):
                yield from unplaced(inner, rule.get(name), f"{path}.{name}")


@pytest.mark.parametrize(
    ("request_type", "table"),
    [
        (chat_params.CompletionCreateParamsStreaming, openai_tables.CHAT),
        (completion_create_params.CompletionCreateParamsStreaming, openai_tables.COMPLETIONS),
        (embedding_create_params.EmbeddingCreateParams, openai_tables.EMBEDDINGS),
        (response_create_params.ResponseCreateParamsStreaming, openai_tables.RESPONSES),
        (message_create_params.MessageCreateParamsStreaming, anthropic_tables.MESSAGES),
        (beta_message_params.MessageCreateParamsStreaming, anthropic_tables.MESSAGES),
        (message_count_tokens_params.MessageCountTokensParams, anthropic_tables.MESSAGES),
    ],
)
def test_every_field_of_the_sdk_has_a_place(request_type, table):
    assert sorted(set(unplaced(request_type, table))) == []
    assert list(unplaced(request_type, {k: v for k, v in table.items() if k != "model"})) == [
        ".model"
    ]
