"""The rule for each field of Anthropic's routes."""

from llamabind.protocols import history_tables
from llamabind.protocols.rules import (
    ALWAYS_OFF,
    APPLIED,
    NO_OP,
    NOT_APPLIED,
    STATELESS,
    History,
    Kinds,
    NotApplied,
    Refused,
    Table,
    each,
)

_HOSTED_TOOLS = """
    bash code_execution browser_toolset memory computer computer_toolset text_editor web_search web_fetch
    tool_search_tool_bm25 tool_search_tool_regex wait advisor mcp_toolset"""
_THINKING: Table = {"display": NotApplied(("summarized",)), "block_binding": NOT_APPLIED}
_CHOICE = each(APPLIED, "name disable_parallel_tool_use")
MESSAGES: Table = {
    **each(APPLIED, "model stream max_tokens temperature top_p top_k stop_sequences cache_salt"),
    "system": History(history_tables.PARTS),
    "messages": history_tables.MESSAGES,
    **each(APPLIED, "chat_template_kwargs cache_prompt priority"),
    "tools": Kinds(
        {
            "custom": {
                **each(APPLIED, "name description input_schema input_examples strict"),
                "eager_input_streaming": NO_OP,
                "defer_loading": ALWAYS_OFF,
                **each(NOT_APPLIED, "allowed_callers cache_control"),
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
            "enabled": {"budget_tokens": APPLIED, **_THINKING},
            **each(_THINKING, "adaptive disabled"),
            "between_tools": NOT_APPLIED,
        }
    ),
    "output_config": {
        "effort": APPLIED,
        "format": Kinds({"json_schema": {"schema": APPLIED}}, unknown=Refused("use json_schema")),
        "task_budget": NOT_APPLIED,
    },
    "output_format": Kinds(
        {"json_schema": {"schema": APPLIED}}, unknown=Refused("use json_schema")
    ),
    "thread": Kinds({"create": NOT_APPLIED, "continue": STATELESS}),
    "resumption": NotApplied(({"type": "disabled"},)),
    "service_tier": NotApplied(("auto", "standard_only")),
    "speed": NotApplied(("standard",)),
    **each(NOT_APPLIED, "metadata cache_control context_management compaction container betas"),
    **each(NOT_APPLIED, "mcp_servers billing_policy diagnostics fallbacks fallback_credit_token"),
    **each(NOT_APPLIED, "inference_geo server_timeout_minutes user_profile_id workspace_id"),
}
