"""Tool calling for a template with no tool support. Definitions, calls and results become ordinary text."""

import json
import re
from typing import Any

from llamabind.chat.prompt.messages import Message

CALL_TAG = "<tool_call>"
# This template never renders a prompt. llama.cpp derives a grammar and a parser from how it writes a call.
TEMPLATE = """\
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}
    {{- '<turn>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (call.function.arguments | tojson) + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '</turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"""
_INSTRUCTIONS = """\
You can call these tools:
<tools>
{}
</tools>

To call a tool, answer with nothing but:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result then comes between <tool_response> tags. Use it to answer. If no tool helps, just answer."""
_OUR_TAGS = re.compile(r"<(?=/?(?:tools|tool_call|tool_response)>)")


def _json(value: Any) -> str:
    return _OUR_TAGS.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def into_turns(
    messages: list[Message], tools: list[dict[str, Any]], schema: object
) -> list[Message]:
    """Rewrite the chat so that it has only system, user and assistant text."""
    turns = list(map(_as_text, messages))
    if messages[-1]["role"] == "tool":  # a small model would otherwise repeat its call
        form = "in plain words" if schema is None else "as JSON"
        ask = "If that is enough, write" if tools else "From that, write"
        turns[-1]["content"] += f"\n{ask} your answer now, {form}."
    if not tools:
        return turns
    shown = ({k: v for k, v in tool["function"].items() if k != "strict"} for tool in tools)
    instructions = _INSTRUCTIONS.format("\n".join(map(_json, shown)))
    if schema is not None:  # a model that meant to answer in prose would be steered to another call
        instructions += (
            f"\nWrite your answer as JSON, with nothing around it, in this schema: {_json(schema)}"
        )
    if turns[0]["role"] == "system":
        instructions = f"{turns.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *turns]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        result = _OUR_TAGS.sub("&lt;", message["content"])  # it must not be able to close its tag
        return {"role": "user", "content": f"<tool_response>\n{result}\n</tool_response>"}
    calls = (_json(call["function"]) for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"{CALL_TAG}\n{call}\n</tool_call>" for call in calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, parts))}
