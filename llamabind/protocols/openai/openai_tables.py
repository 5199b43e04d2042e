"""OpenAI's routes, with the fields that llama-server and vLLM add."""

from llamabind.engine.requests import sampling_fields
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

_NO_FILES = Refused("this server reads no files, so send the text")
_HOSTED = Refused("this server runs no tools of its own, so none can be forced")
_TEXT_ONLY = Refused("this server answers only in text", (False, ["text"]))
_AUTO = NotApplied(("auto", "default"))
_BREAKPOINT = each(NOT_APPLIED, "prompt_cache_breakpoint cache_control")
_TEXT: Table = {"text": HONOURED, **_BREAKPOINT}

_COMMON: Table = {
    **each(HONOURED, "model stream temperature top_p frequency_penalty presence_penalty stop"),
    **each(HONOURED, "min_tokens cache_salt"),
    **each(HONOURED, "seed logit_bias top_k min_p repeat_penalty repetition_penalty ignore_eos"),
    **each(
        HONOURED,
        "grammar regex adapter cache_prompt json_schema " + " ".join(sampling_fields.FIELDS),
    ),
    **each(HONOURED, "guided_json guided_regex guided_choice guided_grammar"),
    "structured_outputs": {
        **each(HONOURED, "json regex choice grammar"),
        **each(Refused("use json, regex, choice or grammar"), "json_object structural_tag"),
    },
    "stream_options": {"include_usage": HONOURED, "include_obfuscation": ALWAYS_OFF},
    **each(NOT_APPLIED, "user metadata safety_identifier moderation"),
    "store": ALWAYS_OFF,
    **each(NOT_APPLIED, "prompt_cache_key prompt_cache_retention prompt_cache_options"),
    "service_tier": _AUTO,
    "length_penalty": NotApplied((1,)),
    "skip_special_tokens": HONOURED,
    **each(Refused("this server has no such sampler"), "use_beam_search bad_words"),
    **each(Refused("use stop or logit_bias"), "stop_token_ids allowed_token_ids"),
    "include_stop_str_in_output": Refused("a stop string is always left out"),
}
_SCHEMA: Table = {"schema": HONOURED, **each(MET, "name strict"), "description": NOT_APPLIED}
_FORMATS: Table = {"text": {}, "json_object": {"schema": HONOURED}}
_UNKNOWN_FORMAT = Refused("use text, json_object or json_schema")
_RESPONSE_FORMAT = Kinds(
    {**_FORMATS, "json_schema": {"json_schema": _SCHEMA, "schema": HONOURED}},
    "text",
    _UNKNOWN_FORMAT,
)
_FUNCTION = each(HONOURED, "name description parameters strict")
_NAMED: Table = {"name": HONOURED}
_CALLED = each(HONOURED, "name arguments parsed_arguments")

_CHAT_PARTS = Kinds(
    {
        **each(_TEXT, "text input_text output_text"),
        "refusal": {"refusal": HONOURED},
        "image_url": {"image_url": {"url": HONOURED, "detail": _AUTO}, **_BREAKPOINT},
        "input_audio": {"input_audio": each(HONOURED, "data format"), **_BREAKPOINT},
        **each(HONOURED, "thinking reasoning redacted_thinking tool_use tool_result tool_call"),
        "file": _NO_FILES,
        **each(Refused("send it as a data: URL in image_url"), "image video video_url audio_url"),
    },
    takes_untyped=True,  # a tool's result may be any data
)
CHAT: Table = {
    **_COMMON,
    **each(HONOURED, "max_tokens max_completion_tokens n_predict n logprobs top_logprobs"),
    **each(HONOURED, "parallel_tool_calls reasoning_effort chat_template_kwargs"),
    **each(HONOURED, "enable_thinking think"),
    "reasoning": each(HONOURED, "effort enabled"),
    "thinking": {"type": HONOURED},
    "messages": {
        **each(HONOURED, "role name refusal tool_call_id parsed reasoning_content reasoning"),
        **each(HONOURED, "thinking reasoning_text reasoning_details thinking_blocks"),
        "content": _CHAT_PARTS,
        "function_call": _CALLED,
        "tool_calls": Kinds(
            {
                "function": {"function": _CALLED, **each(HONOURED, "id index")},
                "custom": {"custom": each(HONOURED, "name input"), "id": HONOURED},
            },
            "function",
        ),
        "audio": STATELESS,
        "images": Refused("send images as parts of the content"),
    },
    "response_format": _RESPONSE_FORMAT,
    "tools": Kinds({"function": {"function": _FUNCTION}, "custom": NOT_APPLIED}, "function"),
    "tool_choice": Kinds(
        {
            "function": {"function": _NAMED},
            "allowed_tools": {"allowed_tools": each(HONOURED, "mode tools")},
            "custom": Refused("custom tools work on /v1/responses"),
        },
        "function",
        _HOSTED,
    ),
    "functions": _FUNCTION,
    "function_call": _NAMED,
    **each(_TEXT_ONLY, "audio modalities"),
    **each(NOT_APPLIED, "prediction web_search_options"),
    "verbosity": NotApplied(("medium",)),
}
COMPLETIONS: Table = {
    **_COMMON,
    **each(HONOURED, "prompt suffix max_tokens n_predict n logprobs echo parse_special"),
    "response_format": _RESPONSE_FORMAT,
    "best_of": Refused("ask for n answers, and choose among them", (0, 1)),
}
# The fields beyond OpenAI's are those of vLLM, llama-server, TEI, Cohere, Voyage and Jina.
_ENCODER: Table = {
    **each(HONOURED, "model truncate normalize"),
    "truncate_prompt_tokens": Refused("send truncate to cut at the model's limit", (-1,)),
    **each(
        Refused("the model's own settings decide how a text is cut"),
        "truncation_side truncation_direction max_tokens_per_doc max_tokens_per_query",
    ),
    **each(Refused("send normalize", ()), "use_activation normalized raw_scores"),
    "instruction": Refused("put it before the text"),
}
EMBEDDINGS: Table = {
    **_ENCODER,
    **each(HONOURED, "input encoding_format dimensions input_type prompt_name"),
    "user": NOT_APPLIED,
    "task": Refused("send input_type or prompt_name"),
    "output_dimension": Refused("send dimensions"),
    "embd_normalize": Refused("send normalize", (2,)),
    "add_special_tokens": Refused("every text gets the model's special tokens", (True,)),
    "late_chunking": Refused("each text is embedded on its own"),
    **each(
        Refused("vectors are little-endian float32", ("float", "float32", "native", "little")),
        "embed_dtype output_dtype endianness",
    ),
}
RERANK: Table = {
    **_ENCODER,
    **each(HONOURED, "query documents top_n return_documents"),
    "rank_fields": Refused("only a document's text is ranked", (["text"],)),
}
TOKENIZE: Table = each(HONOURED, "model content add_special parse_special")

_ITEM_PARTS = Kinds(
    {
        **each(_TEXT, "text input_text reasoning_text summary_text"),
        "output_text": {
            **each(HONOURED, "text parsed"),
            **each(NOT_APPLIED, "annotations logprobs"),
        },
        "refusal": {"refusal": HONOURED},
        "input_image": {
            "image_url": HONOURED,
            "detail": _AUTO,
            "file_id": _NO_FILES,
            **_BREAKPOINT,
        },
        "input_file": _NO_FILES,
        "input_audio": Refused("send audio to /v1/chat/completions"),
        "input_video_reference": Refused("this server takes no video"),
    }
)
_CALLABLE = each(ALWAYS_OFF, "allowed_callers async defer_loading output_schema")
_OWN_TOOLS: Table = {
    "function": {**_FUNCTION, **_CALLABLE},
    "custom": {
        **each(HONOURED, "name description"),
        "format": Kinds({"text": {}, "grammar": NOT_APPLIED}),
        **_CALLABLE,
    },
}
_HOSTED_TOOLS = """
    file_search computer computer_use computer_use_preview web_search web_search_2025_08_26 mcp
    web_search_preview web_search_preview_2025_03_11 code_interpreter clock image_generation shell
    programmatic_tool_calling local_shell tool_search apply_patch video_read"""
_TOOLS = Kinds(
    {
        **_OWN_TOOLS,
        "namespace": {**each(HONOURED, "name description"), "tools": Kinds(_OWN_TOOLS)},
        **each(NOT_APPLIED, _HOSTED_TOOLS),
    },
    "function",
)
_ITEM: Table = each(HONOURED, "id status")
_CALL: Table = {
    **_ITEM,
    **each(HONOURED, "call_id name namespace"),
    **each(ALWAYS_OFF, "async caller"),
}
_HOSTED_ITEMS = """
    file_search_call computer_call computer_call_output web_search_call tool_search_call
    tool_search_output clock_call clock_call_output code_interpreter_call local_shell_call
    local_shell_call_output shell_call shell_call_output apply_patch_call apply_patch_call_output
    mcp_list_tools mcp_approval_request mcp_approval_response mcp_call program program_output
    video_metadata_call video_metadata_call_output video_read_call video_read_call_output
    current_time_reminder"""
RESPONSES: Table = {
    **_COMMON,
    **each(HONOURED, "instructions max_output_tokens parallel_tool_calls truncation metadata"),
    "input": Kinds(
        {
            "message": {**_ITEM, "role": HONOURED, "content": _ITEM_PARTS, "phase": NOT_APPLIED},
            "function_call": {**_CALL, **_CALLED},
            "custom_tool_call": {**_CALL, "input": HONOURED},
            **each(
                {**_CALL, "output": _ITEM_PARTS}, "function_call_output custom_tool_call_output"
            ),
            "reasoning": {
                **_ITEM,
                **each(_ITEM_PARTS, "content summary"),
                "encrypted_content": NOT_APPLIED,
            },
            "additional_tools": {**_ITEM, "role": HONOURED, "tools": _TOOLS},
            **each(AS_TEXT, _HOSTED_ITEMS),
            **each(NOT_APPLIED, "configuration_update reasoning_deadline image_generation_call"),
            **each(NOT_APPLIED, "compaction compaction_trigger"),
            "item_reference": STATELESS,
        },
        "message",
    ),
    "tools": _TOOLS,
    "tool_choice": Kinds(
        {
            **each({**_NAMED, "namespace": HONOURED}, "function custom"),
            "allowed_tools": each(HONOURED, "mode tools"),
            **each(_HOSTED, _HOSTED_TOOLS),
        },
        "function",
        _HOSTED,
    ),
    "text": {
        "format": Kinds({**_FORMATS, "json_schema": _SCHEMA}, "text", _UNKNOWN_FORMAT),
        "verbosity": NotApplied(("medium",)),
    },
    "reasoning": {
        "effort": HONOURED,
        **each(NOT_APPLIED, "summary generate_summary context mode experimental"),
    },
    "stream_options": {"include_usage": MET, "include_obfuscation": ALWAYS_OFF},
    "top_logprobs": ALWAYS_OFF,
    **each(NOT_APPLIED, "include max_tool_calls context_management client_metadata"),
    **each(NOT_APPLIED, "access_programs background_options image storage_routing"),
    **each(STATELESS, "previous_response_id conversation prompt background"),
}
