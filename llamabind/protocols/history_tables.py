"""The keys of messages and their parts, in every protocol. Any other key is reported as not applied."""

from llamabind.protocols.rules import ALWAYS_OFF, APPLIED, History, Kinds, NotApplied, Table, each

_KINDS = """text input_text output_text reasoning_text summary_text refusal image image_url input_image
    input_audio document search_result thinking tool_use tool_result"""
_DETAIL = NotApplied(("auto",))
_PART: Table = {
    **each(APPLIED, "text refusal parsed parsed_output source_lang_code target_lang_code"),
    **each(APPLIED, "image input_audio source title context content thinking signature"),
    **each(APPLIED, "id name input tool_use_id is_error"),
    "image_url": {"url": APPLIED, "detail": _DETAIL},
    "detail": _DETAIL,
    "caller": NotApplied(({"type": "direct"},)),
}


def _parts(keys: Table) -> Kinds:
    """A part of an unknown type is passed on, and the engine either renders or refuses it."""
    return Kinds(each(keys, _KINDS), unknown=APPLIED)


PARTS = _parts(_PART | {"content": _parts(_PART)})
_MESSAGE: Table = {
    **each(APPLIED, "role name refusal parsed parts tool_call_id tool_calls function_call"),
    **each(APPLIED, "reasoning reasoning_content reasoning_text reasoning_details"),
    **each(APPLIED, "thinking thinking_blocks tool_name"),
    "content": PARTS,
}
MESSAGES = History(_MESSAGE)
OLLAMA_MESSAGES = History(_MESSAGE | {"images": APPLIED})
ITEM: Table = {
    **each(APPLIED, "type id status role call_id name namespace arguments parsed_arguments input"),
    **each(PARTS, "content summary output"),
    **each(ALWAYS_OFF, "async caller"),
}
ITEM_KINDS = """message reasoning function_call function_call_output custom_tool_call
    custom_tool_call_output"""
