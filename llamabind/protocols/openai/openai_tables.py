"""The rule for each field of OpenAI's routes, including those that llama-server and vLLM add."""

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

_HOSTED = Refused("this server runs no tools of its own, so none can be forced")
_NO_CUSTOM = Refused("custom tools work on /v1/responses")
_TEXT_ONLY = Refused("this server answers only in text", (False, ["text"]))
_AUTO = NotApplied(("auto", "default"))
# These have the same name and meaning as the engine's keywords.
ENGINE_KEYWORDS = """
    temperature top_p top_k min_p typical_p top_n_sigma frequency_penalty presence_penalty repeat_penalty
    repeat_last_n xtc_probability xtc_threshold dynatemp_range dynatemp_exponent mirostat mirostat_tau
    mirostat_eta dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    min_tokens ignore_eos grammar regex adapter cache_salt priority"""
BUDGETS = "thinking_token_budget thinking_budget_tokens reasoning_budget_tokens"

_COMMON: Table = {
    **each(APPLIED, ENGINE_KEYWORDS),
    **each(
        APPLIED, "model stream stop seed logit_bias repetition_penalty cache_prompt json_schema"
    ),
    **each(APPLIED, "guided_json guided_regex guided_choice guided_grammar"),
    "structured_outputs": {
        **each(APPLIED, "json regex choice grammar"),
        **each(Refused("use json, regex, choice or grammar"), "json_object structural_tag"),
        **each(
            Refused("JSON is always generated on one line"),
            "whitespace_pattern disable_any_whitespace",
        ),
    },
    "stream_options": {"include_usage": APPLIED, "include_obfuscation": ALWAYS_OFF},
    **each(NOT_APPLIED, "user metadata safety_identifier moderation"),
    "store": ALWAYS_OFF,
    **each(NOT_APPLIED, "prompt_cache_key prompt_cache_retention prompt_cache_options"),
    "service_tier": _AUTO,
    "length_penalty": NotApplied((1,)),
    "skip_special_tokens": APPLIED,
    **each(
        Refused("this server has no such sampler"),
        "use_beam_search bad_words logits_processors repetition_detection watermarking vllm_xargs",
    ),
    "samplers": Refused("the model decides the order of the samplers"),
    "min_keep": Refused("samplers always keep a minimum of one token", (0, 1)),
    "adaptive_target": Refused("this server has no such sampler", (-1,)),
    **each(Refused("use stop or logit_bias"), "stop_token_ids allowed_token_ids n_indent"),
    "t_max_predict_ms": Refused("use max_tokens", (-1, 0)),
    "include_stop_str_in_output": Refused("a stop string is never included in the output"),
    **each(Refused("shorten the prompt yourself"), "truncate_prompt_tokens truncation_side"),
    "lora": Refused("use the field adapter, with the adapter's name"),
    "chat_template": Refused("the server's operator chooses the template"),
    **each(
        Refused("a grammar always constrains the whole answer, including its whitespace"),
        "grammar_lazy grammar_triggers guided_whitespace_pattern structural_tag",
    ),
    **each(
        Refused("use the field skip_special_tokens"),
        "preserved_tokens spaces_between_special_tokens",
    ),
    "reasoning_format": Refused("reasoning always has a field of its own", ("auto", "deepseek")),
    **each(
        Refused("the template's own tags begin and end the reasoning"),
        """reasoning_budget_message reasoning_budget_start_tag reasoning_budget_end_tag
        reasoning_budget_end_tags""",
    ),
    "prompt_logprobs": Refused("send echo and logprobs to /v1/completions", ()),
    **each(
        Refused("use this route's own field for log-probabilities"),
        """n_probs post_sampling_probs logprob_token_ids return_tokens return_token_ids
        return_tokens_as_token_ids""",
    ),
    **each(
        Refused("the model's projector decides how it reads media"),
        "mm_processor_kwargs media_io_kwargs",
    ),
    **each(
        Refused("send the text as the prompt"),
        "prompt_embeds input_prefix input_suffix input_extra",
    ),
}
_SCHEMA: Table = {"schema": APPLIED, **each(NO_OP, "name strict"), "description": NOT_APPLIED}
_FORMATS: Table = {"text": {}, "json_object": {"schema": APPLIED}}
_UNKNOWN_FORMAT = Refused("use text, json_object or json_schema")
_RESPONSE_FORMAT = Kinds(
    {**_FORMATS, "json_schema": {"json_schema": _SCHEMA, "schema": APPLIED}},
    "text",
    _UNKNOWN_FORMAT,
)
_FUNCTION = each(APPLIED, "name description parameters strict")
_FUNCTION["input_schema"] = Refused("name this field parameters")
_NAMED: Table = {"name": APPLIED}

CHAT: Table = {
    **_COMMON,
    **each(APPLIED, "max_tokens max_completion_tokens n_predict n n_cmpl logprobs top_logprobs"),
    **each(APPLIED, "parallel_tool_calls reasoning_effort chat_template_kwargs"),
    **each(APPLIED, f"enable_thinking think {BUDGETS}"),
    "reasoning": each(APPLIED, "effort enabled max_tokens"),
    "thinking": each(APPLIED, "type budget_tokens"),
    **each(APPLIED, "system documents add_generation_prompt continue_final_message"),
    "messages": history_tables.MESSAGES,
    "response_format": _RESPONSE_FORMAT,
    "tools": Kinds({"function": {"function": _FUNCTION}, "custom": _NO_CUSTOM}, "function"),
    "tool_choice": Kinds(
        {
            "function": {"function": _NAMED},
            "allowed_tools": {"allowed_tools": each(APPLIED, "mode tools")},
            "custom": _NO_CUSTOM,
        },
        "function",
        _HOSTED,
    ),
    "functions": _FUNCTION,
    "function_call": _NAMED,
    **each(_TEXT_ONLY, "audio modalities"),
    "add_special_tokens": Refused("the chat template adds the special tokens"),
    **each(NOT_APPLIED, "prediction web_search_options"),
    "verbosity": NotApplied(("medium",)),
}
COMPLETIONS: Table = {
    **_COMMON,
    **each(APPLIED, "prompt suffix max_tokens n_predict n n_cmpl logprobs echo parse_special"),
    "response_format": _RESPONSE_FORMAT,
    "add_special_tokens": Refused("send the prompt as token ids", (True,)),
    "best_of": Refused("ask for n answers, and choose among them", (0, 1)),
}
# The fields beyond OpenAI's are those of vLLM, llama-server, TEI, Cohere, Voyage and Jina.
_ENCODER: Table = {
    **each(APPLIED, "model truncate normalize"),
    "truncate_prompt_tokens": Refused(
        "use the field truncate, which truncates at the model's limit", (-1,)
    ),
    **each(
        Refused("the model's own settings decide how a text is truncated"),
        "truncation_side truncation_direction max_tokens_per_doc max_tokens_per_query",
    ),
    **each(Refused("use the field normalize", ()), "use_activation normalized raw_scores"),
    "instruction": Refused("put the instruction at the start of the text"),
}
EMBEDDINGS: Table = {
    **_ENCODER,
    **each(APPLIED, "input encoding_format dimensions input_type prompt_name"),
    "user": NOT_APPLIED,
    "task": Refused("use the field input_type or prompt_name"),
    "output_dimension": Refused("use the field dimensions"),
    "embd_normalize": Refused("use the field normalize", (2,)),
    "add_special_tokens": Refused("every text gets the model's special tokens", (True,)),
    "late_chunking": Refused("each text is embedded on its own"),
    **each(
        Refused("vectors are little-endian float32", ("float", "float32", "native", "little")),
        "embed_dtype output_dtype endianness",
    ),
}
RERANK: Table = {
    **_ENCODER,
    **each(APPLIED, "query documents top_n return_documents"),
    "rank_fields": Refused("only a document's text is ranked", (["text"],)),
}
TOKENIZE: Table = each(APPLIED, "model content add_special parse_special")

_CALLABLE = each(ALWAYS_OFF, "allowed_callers async defer_loading output_schema")
_OWN_TOOLS: Table = {
    "function": {**_FUNCTION, **_CALLABLE},
    "custom": {
        **each(APPLIED, "name description"),
        "format": Kinds({"text": {}, "grammar": each(APPLIED, "syntax definition")}),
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
        "namespace": {**each(APPLIED, "name description"), "tools": Kinds(_OWN_TOOLS)},
        **each(NOT_APPLIED, _HOSTED_TOOLS),
    },
    "function",
)
RESPONSES: Table = {
    **_COMMON,
    **each(APPLIED, "instructions max_output_tokens parallel_tool_calls truncation metadata"),
    "chat_template_kwargs": APPLIED,
    "input": Kinds(
        {
            **each(History(history_tables.ITEM), history_tables.ITEM_KINDS),
            "additional_tools": {**each(APPLIED, "id status role"), "tools": _TOOLS},
            **each(NOT_APPLIED, "configuration_update reasoning_deadline compaction_trigger"),
            "compaction": Refused("only its provider can read it, so send the conversation itself"),
            "image_generation_call": Refused("send the image as an input_image"),
            "item_reference": STATELESS,
        },
        "message",
        APPLIED,  # what a hosted tool did, which the model gets as JSON
    ),
    "tools": _TOOLS,
    "tool_choice": Kinds(
        {
            **each({**_NAMED, "namespace": APPLIED}, "function custom"),
            "allowed_tools": each(APPLIED, "mode tools"),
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
        "effort": APPLIED,
        **each(NOT_APPLIED, "summary generate_summary context mode experimental"),
    },
    "stream_options": {"include_usage": NO_OP, "include_obfuscation": ALWAYS_OFF},
    "top_logprobs": Refused("log-probabilities come from /v1/chat/completions"),
    "include": APPLIED,
    **each(NOT_APPLIED, "max_tool_calls context_management client_metadata"),
    **each(NOT_APPLIED, "access_programs background_options image storage_routing"),
    **each(STATELESS, "previous_response_id conversation prompt background"),
}
