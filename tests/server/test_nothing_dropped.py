"""What a request says reaches the model or is refused, on every route."""

import json
import re

import pytest

import llamabind as lb
from llamabind import protocols
from llamabind.protocols.problems import Problem
from llamabind.server import create_app, http_client
from llamabind.server.routes.not_applied import HEADER
from llamabind.testing import scripted_engine
from tests.support import PLAIN_TEMPLATE, UPSTREAM, template, tiny_path

HI = [{"role": "user", "content": "Hi"}]
BASE = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
}
# The extra fields of vLLM's chat and completion requests.
VLLM = """
    thinking_token_budget include_reasoning use_beam_search top_k min_p repetition_penalty watermarking
    length_penalty stop_token_ids include_stop_str_in_output ignore_eos min_tokens skip_special_tokens
    spaces_between_special_tokens truncate_prompt_tokens truncation_side prompt_logprobs logprob_token_ids
    allowed_token_ids bad_words echo add_generation_prompt continue_final_message add_special_tokens
    documents chat_template chat_template_kwargs media_io_kwargs mm_processor_kwargs priority request_id
    session_id return_tokens_as_token_ids return_token_ids return_prompt_text cache_salt kv_transfer_params
    vllm_xargs repetition_detection prompt_embeds logits_processors guided_whitespace_pattern best_of"""
# They leave the answer as it is, or act only together with a field that is refused.
HINTS = """
    include_reasoning length_penalty priority request_id session_id return_prompt_text kv_transfer_params
    adaptive_decay backend_sampling n_cache_reuse n_discard n_keep reasoning_control response_fields
    return_progress sse_ping_interval timings_per_token verbose t_max_prompt_ms include_usage
    stream_options"""
OF_SPEECH = {"cfg_scale", "flow_steps", "loudness", "speed"}  # a route that we do not have


def fields_of_llama_server():
    source = (UPSTREAM / "tools" / "server" / "server-schema.cpp").read_text()
    return re.findall(r'(?:new field_\w+|add_alias)\("(\w+)"', source)


@pytest.mark.checkout
@pytest.mark.parametrize("route", BASE)
def test_every_field_of_vllm_and_llama_server_is_applied_or_refused(route):
    def outcome(fields):
        try:
            call = protocols.read(route, BASE[route] | fields)
        except Problem:
            return "refused"
        return call.options, call.prompts, call.n, call.echo

    names = {*VLLM.split(), *fields_of_llama_server()} - {*HINTS.split(), *OF_SPEECH}
    assert len(names) > 80
    assert {name for name in names if outcome({name: 7}) == outcome({})} == set()


@pytest.fixture
def ask():
    """Sends a request, and gives the response and what the engine was asked."""

    def send(route, fields, reply="ok", **options):
        with scripted_engine([reply], **options) as llm, http_client({"m": llm}) as http:
            answer = http.post(route, json={"model": "m"} | BASE[route] | fields)
            return answer, llm.requests[0] if llm.requests else None

    return send


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLED = [*HI, {"role": "assistant", "tool_calls": [CALL]}]
USED = [*HI, {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]}]
DATA = [{"type": "flight", "gate": "MARK"}]
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "MARK"}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": DATA}
OUTPUT = [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]
OUTPUT += [{"type": "function_call_output", "call_id": "c", "output": DATA}]
EXAMPLES = {"name": "f", "input_schema": {}, "input_examples": [{"a": "MARK"}]}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"messages": [*CALLED, {"role": "tool", "content": DATA}]}),
        ("chat/completions", {"messages": [{"role": "user", "content": [DOCUMENT]}]}),
        ("chat/completions", {"messages": [{"role": "model", "parts": [{"text": "MARK"}]}, *HI]}),
        ("chat/completions", {"system": "MARK"}),
        ("messages", {"messages": [*USED, {"role": "user", "content": [RESULT]}]}),
        ("messages", {"system": [DOCUMENT]}),
        ("messages", {"tools": [EXAMPLES]}),
        ("responses", {"input": [*HI, *OUTPUT]}),
        ("responses", {"input": [{"type": "never_heard", "note": "MARK"}]}),
    ],
)
def test_content_is_shown(ask, route, fields):
    answer, asked = ask(f"/v1/{route}", fields)
    assert (answer.status_code, answer.headers.get(HEADER)) == (200, None), answer.text
    assert "MARK" in json.dumps([asked.messages, asked.options["tools"]])


FILE = [{"role": "user", "content": [{"type": "input_file", "file_data": "AAAA"}]}]
BEGUN = [*HI, {"role": "assistant", "content": "Well,"}]
LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("chat/completions", {"messages": FILE}, "input_file"),
        ("messages", {"messages": FILE}, "input_file"),
        ("responses", {"input": FILE}, "input_file"),
        ("chat/completions", {"documents": [{"text": "a"}]}, "documents"),
        ("chat/completions", {"add_generation_prompt": False}, "add_generation_prompt"),
        (
            "chat/completions",
            {"messages": BEGUN, "continue_final_message": False},
            "continue_final",
        ),
        ("chat/completions", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "custom"),
        ("responses", {"response_format": {"type": "json_object"}}, "response_format"),
        ("responses", {"max_tokens": 5}, "max_tokens"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"tools": [{"type": "custom", "name": "f", "format": LARK}]}, "Lark"),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": "a"}]}, "compaction"),
        ("responses", {"input": [{"role": "user", "content": "a", "images": ["b"]}]}, "images"),
        ("responses", {"input": [{"role": "assistant", "parts": [{"text": "a"}]}, *HI]}, "parts"),
        ("responses", {"input": [*HI, OUTPUT[0], OUTPUT[1] | {"content": "a"}]}, "content"),
        (
            "messages",
            {"messages": [*USED, {"role": "user", "content": [RESULT | {"text": "a"}]}]},
            "'text'",
        ),
        ("chat/completions", {"guided_json": {"const": 1}, "json_schema": {"const": 2}}, "schemas"),
        ("messages", {"seed": 0}, "seed"),
        ("completions", {"messages": HI}, "messages"),
    ],
)
def test_what_would_not_reach_the_model_is_refused_by_name(ask, route, fields, named):
    answer, _ = ask(f"/v1/{route}", fields)
    assert (answer.status_code, named in answer.text) == (400, True), answer.text


SAMPLING = {"temperature": 1, "top_p": 1, "stream": False}
PENALTIES = {"n": 1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}, "stop": None}
TEXT = {"type": "text"}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", PENALTIES | {"response_format": TEXT, "modalities": ["text"]}),
        ("chat/completions", {"logprobs": False, "store": False, "parallel_tool_calls": True}),
        ("chat/completions", {"service_tier": "auto", "tool_choice": "none", "tools": []}),
        ("completions", PENALTIES | {"response_format": TEXT, "best_of": 1, "echo": False}),
        ("responses", {"text": {"format": TEXT}, "truncation": "disabled", "background": False}),
        ("responses", {"tools": [{"type": "custom", "name": "f", "format": TEXT}]}),
    ],
)
def test_the_defaults_of_openai_s_api_may_be_spelled_out(ask, route, fields):
    answer, _ = ask(f"/v1/{route}", SAMPLING | fields)
    assert (answer.status_code, answer.headers.get(HEADER)) == (200, None), answer.text


@pytest.mark.parametrize("name", ["guided_json", "json_schema"])
def test_json_mode_does_not_replace_a_schema(ask, name):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    fields = {name: schema, "response_format": {"type": "json_object"}}
    assert ask("/v1/chat/completions", fields, '{"a": 1}')[1].options["schema"] == schema


def test_a_request_that_disables_truncation_beats_the_default(ask):
    long = [{"role": "user", "content": "x" * 400}, {"role": "assistant", "content": "y"}, *HI]
    options = {"n_ctx": 256, "defaults": {"overflow": "drop_oldest"}}
    for fields, status in ({}, 200), ({"truncation": "disabled"}, 400):
        assert ask("/v1/responses", fields | {"input": long}, **options)[0].status_code == status


def test_the_parts_of_a_reasoning_summary_stay_apart():
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    call = protocols.read(
        "/v1/responses", {"input": [*HI, {"type": "reasoning", "summary": summary}]}
    )
    assert call.prompts[0][-1]["reasoning_details"] == ["One.\n\nTwo."]


def test_hints_in_a_history_are_reported(ask):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    answer, _ = ask("/v1/messages", {"messages": [{"role": "user", "content": [part]}]})
    assert answer.headers[HEADER] == "messages.content.cache_control"


def test_template_variables_are_merged_with_the_defaults(ask):
    source = "{{ tone }}{{ mood }}{{ documents }}" + PLAIN_TEMPLATE
    options = {"chat_template": source, "defaults": {"template_args": {"tone": "dry"}}}
    for own in ({}, {"mood": "calm"}):
        fields = {"chat_template_kwargs": own, "documents": [{"text": "a"}]}
        _, asked = ask("/v1/chat/completions", fields, **options)
        assert asked.options["template_args"] == {
            "tone": "dry",
            "documents": [{"text": "a"}],
            **own,
        }


def test_no_limit_in_a_request_beats_the_default_limit(ask):
    answer, _ = ask("/v1/completions", {"max_tokens": -1}, "Hello", defaults={"max_tokens": 2})
    assert answer.json()["choices"][0]["text"] == "Hello"


def test_a_custom_tool_s_pattern_binds_its_input(ask):
    digits = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
    tools = {"tools": [{"type": "custom", "name": "f", "format": digits}]}
    good, bad = (ask("/v1/responses", tools, lb.ToolCall("c", "f", {"input": t}))[0] for t in "1a")
    assert (good.json()["output"][0]["input"], bad.status_code != 200) == ("1", True)


def test_a_chat_answer_has_the_keys_that_openai_s_specification_requires(ask):
    [choice] = ask("/v1/chat/completions", {"logprobs": True})[0].json()["choices"]
    assert choice["message"].keys() >= {"role", "content", "refusal"}
    assert choice["logprobs"].keys() >= {"content", "refusal"}


@pytest.mark.parametrize(
    ("limit", "reason"), [(9, "max_tokens"), (999, "model_context_window_exceeded")]
)
def test_a_full_context_is_told_from_max_tokens(ask, limit, reason):
    answer, _ = ask("/v1/messages", {"max_tokens": limit}, "a" * 500, n_ctx=256)
    assert answer.json()["stop_reason"] == reason


@pytest.mark.parametrize(
    ("name", "reported"),
    [("Qwen-Qwen3-0.6B", None), ("Qwen-Qwen2.5-7B-Instruct", "thinking")],
)
def test_a_budget_for_reasoning_is_applied_or_reported(shallow, name, reported):
    body = {"model": "m", "messages": HI, "max_tokens": 9, "thinking_token_budget": 3}
    with (
        lb.Engine(shallow, n_ctx=256, chat_template=template(name)) as llm,
        http_client({"m": llm}) as http,
    ):
        answer = http.post("/v1/chat/completions", json=body)
    reasoned = answer.json()["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert (answer.headers.get(HEADER), reasoned > 0) == (reported, not reported)


@pytest.mark.parametrize("budget", [None, 1 << 30])
def test_a_build_without_estimates_serves_the_default_context(monkeypatch, budget):
    def lacking(*args, **options):
        raise lb.BackendError("This build lacks the part for estimates.")

    monkeypatch.setattr(lb, "estimate", lacking)
    monkeypatch.setattr("llamabind.backend.defaults.DEFAULT_N_CTX", 64)
    with http_client(create_app({"m": tiny_path("llama")}, memory_budget=budget)) as http:
        body = {"model": "m", "prompt": [5], "max_tokens": 1}
        assert http.post("/v1/completions", json=body).status_code == 200
