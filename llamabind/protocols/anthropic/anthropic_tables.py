"""Anthropic's routes."""

from llamabind.protocols.rules import (
    ALWAYS_OFF,
    AS_TEXT,
    HONOURED,
    MET,
    NOT_APPLIED,
    STATELESS,
    Kinds,
    NotApplied,
    Refused,
    Table,
    each,
)

_NOT_FETCHED = Refused("this server fetches nothing, so send the data itself")
_BLOCK = each(NOT_APPLIED, "cache_control citations")
_TEXT: Table = {**each(HONOURED, "text parsed_output"), **_BLOCK}
_TEXTS = Kinds({"text": _TEXT})
_IMAGE: Table = {
    "source": Kinds(
        {"base64": each(HONOURED, "data media_type"), **each(_NOT_FETCHED, "url file")},
        unknown=_NOT_FETCHED,
    ),
    "transformations": NOT_APPLIED,
    **_BLOCK,
}
_CONTENT: Table = {
    "text": _TEXT,
    "image": _IMAGE,
    "document": {
        "source": Kinds(
            {
                "text": each(HONOURED, "data media_type"),
                "content": {"content": Kinds({"text": _TEXT, "image": _IMAGE})},
                "base64": Refused("this server reads no PDF, so send its text"),
                **each(_NOT_FETCHED, "url file"),
            },
            unknown=_NOT_FETCHED,
        ),
        **each(HONOURED, "title context"),
        **_BLOCK,
    },
    "search_result": {**each(HONOURED, "source title"), "content": _TEXTS, **_BLOCK},
}
_HOSTED_BLOCKS = """
    server_tool_use web_search_tool_result web_fetch_tool_result code_execution_tool_result
    bash_code_execution_tool_result text_editor_code_execution_tool_result tool_search_tool_result
    advisor_tool_result mcp_tool_use mcp_tool_result compaction"""
_BLOCKS = Kinds(
    {
        **_CONTENT,
        "thinking": each(HONOURED, "thinking signature"),
        "tool_use": {
            **each(HONOURED, "id name input"),
            **each(NOT_APPLIED, "cache_control toolset_name"),
            "caller": NotApplied(({"type": "direct"},)),
        },
        "tool_result": {
            **each(HONOURED, "tool_use_id is_error"),
            "content": Kinds({**_CONTENT, **each(AS_TEXT, "tool_reference browser_state")}),
            **each(NOT_APPLIED, "cache_control status toolset_name"),
        },
        **each(AS_TEXT, _HOSTED_BLOCKS),
        **each(
            NOT_APPLIED, "redacted_thinking tool_addition tool_removal mcp_tool_listing fallback"
        ),
        "container_upload": _NOT_FETCHED,
    }
)
_HOSTED_TOOLS = """
    bash code_execution browser_toolset memory computer computer_toolset text_editor web_search web_fetch
    tool_search_tool_bm25 tool_search_tool_regex wait advisor mcp_toolset"""
_THINKING: Table = {"display": NotApplied(("summarized",)), "block_binding": NOT_APPLIED}
_CHOICE = each(HONOURED, "name disable_parallel_tool_use")
MESSAGES: Table = {
    **each(HONOURED, "model stream max_tokens temperature top_p top_k stop_sequences cache_salt"),
    "system": _TEXTS,
    "messages": {
        "role": HONOURED,
        "content": _BLOCKS,
        **each(NOT_APPLIED, "clear_at output_config"),
    },
    "tools": Kinds(
        {
            "custom": {
                **each(HONOURED, "name description input_schema strict"),
                "eager_input_streaming": MET,
                "defer_loading": ALWAYS_OFF,
                **each(NOT_APPLIED, "allowed_callers cache_control input_examples"),
            },
            **each(NOT_APPLIED, _HOSTED_TOOLS),
        },
        "custom",
        by_stem=True,
    ),
    "tool_choice": Kinds(
        each(_CHOICE, "auto any tool none"), "auto", Refused("use auto, any, tool or none")
    ),
    "thinking": Kinds(
        {
            "enabled": {"budget_tokens": HONOURED, **_THINKING},
            **each(_THINKING, "adaptive disabled"),
            "between_tools": NOT_APPLIED,
        }
    ),
    "output_config": {
        "effort": HONOURED,
        "format": Kinds({"json_schema": {"schema": HONOURED}}, unknown=Refused("use json_schema")),
        "task_budget": NOT_APPLIED,
    },
    "output_format": Kinds(
        {"json_schema": {"schema": HONOURED}}, unknown=Refused("use json_schema")
    ),
    "thread": Kinds({"create": NOT_APPLIED, "continue": STATELESS}),
    "resumption": NotApplied(({"type": "disabled"},)),
    "service_tier": NotApplied(("auto", "standard_only")),
    "speed": NotApplied(("standard",)),
    **each(NOT_APPLIED, "metadata cache_control context_management compaction container betas"),
    **each(NOT_APPLIED, "mcp_servers billing_policy diagnostics fallbacks fallback_credit_token"),
    **each(NOT_APPLIED, "inference_geo server_timeout_minutes user_profile_id workspace_id"),
}
