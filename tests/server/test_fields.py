"""No field of a request is lost: it changes the outcome, is reported, or asks for the default."""

import dataclasses
import re

import pytest

import llamabind as lb
from llamabind.engine.dispatcher import Dispatcher
from llamabind.protocols.anthropic import anthropic_tables
from llamabind.protocols.fields import Fields
from llamabind.protocols.openai import openai_tables
from llamabind.protocols.rules import APPLIED, Kinds
from llamabind.server import create_app, http_client
from llamabind.server.routes.not_applied import HEADER
from tests.support import template

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "chat/completions": (openai_tables.CHAT, {"messages": HI, "max_tokens": 1}),
    "completions": (openai_tables.COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}),
    "responses": (openai_tables.RESPONSES, {"input": "Hi", "max_output_tokens": 1}),
    "messages": (anthropic_tables.MESSAGES, {"messages": HI, "max_tokens": 1}),
}
# False or 0 is what these are when they are left out.
OFF_BY_DEFAULT = """
    stream stream_options.include_usage stream_options.include_obfuscation ignore_eos logprobs
    top_logprobs echo parse_special store background min_tokens use_beam_search bad_words best_of
    stop_token_ids allowed_token_ids include_stop_str_in_output structured_outputs.json_object
    structured_outputs.structural_tag audio modalities previous_response_id conversation prompt thread
    logits_processors repetition_detection watermarking vllm_xargs samplers min_keep n_indent lora
    t_max_predict_ms truncate_prompt_tokens truncation_side chat_template grammar_lazy grammar_triggers
    guided_whitespace_pattern structural_tag structured_outputs.whitespace_pattern preserved_tokens
    structured_outputs.disable_any_whitespace spaces_between_special_tokens reasoning_budget_message
    reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags n_probs return_tokens
    post_sampling_probs logprob_token_ids return_token_ids return_tokens_as_token_ids prompt_embeds
    mm_processor_kwargs media_io_kwargs input_prefix input_suffix input_extra add_special_tokens
    continue_final_message functions.input_schema"""
HISTORIES = ("messages", "input", "system")  # whose parts have tests of their own
FUNCTION = {"name": "f", "parameters": {}}
SCHEMA = {"name": "s", "schema": {"type": "null"}}
CHAT_TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
DIGITS = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
OWN_TOOLS = [{"type": "function", **FUNCTION}, {"type": "custom", "name": "g", "format": DIGITS}]
SPACE = {"tools": [{"type": "namespace", "name": "n", "tools": OWN_TOOLS}, *OWN_TOOLS]}
FORMATS = [{"response_format": {"type": "json_object"}}]
FORMATS += [{"response_format": {"type": "json_schema", "json_schema": SCHEMA}}]
# Requests that between them have an object of every kind.
KINDS = {
    "chat/completions": [
        *FORMATS,
        CHAT_TOOLS | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        CHAT_TOOLS | {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": []}}},
        {"functions": [FUNCTION], "function_call": {"name": "f"}},
    ],
    "completions": FORMATS,
    "responses": [
        {"text": {"format": {"type": "json_schema", **SCHEMA}}},
        SPACE | {"tool_choice": {"type": "function", "name": "f"}},
        SPACE | {"tool_choice": {"type": "allowed_tools", "tools": []}},
    ],
    "messages": [
        {"tools": [{"name": "f", "input_schema": {}}], "tool_choice": {"type": "auto"}},
        {"thinking": {"type": "enabled", "budget_tokens": 5}},
        {"output_format": {"type": "json_schema", "schema": {}}},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
    ],
}


@pytest.fixture(scope="module")
def app(shallow):
    with lb.Engine(shallow, n_ctx=1024, chat_template=template("Qwen-Qwen3-0.6B"), threads=1) as e:
        yield create_app({"m": e})


@pytest.fixture
def outcome(app, monkeypatch):
    """A request's status, what was not applied, and the options that the engine got."""
    got, submit = [], Dispatcher.submit

    def recording(self, request, reply):
        options = dataclasses.replace(request.options, seed=request.options.seed == 0)
        got.append((options, request.prompt))
        submit(self, request, reply)

    def ask(route, fields):
        got.clear()
        answer = http.post(f"/v1/{route}", json={"model": "m"} | ROUTES[route][1] | fields)
        assert answer.status_code in (200, 400), answer.text
        return answer.status_code, answer.headers.get(HEADER), *(got[0] if got else (None, None))

    monkeypatch.setattr(Dispatcher, "submit", recording)
    with http_client(app) as http:
        yield ask


def leaves(rule, path=(), kinds=True):
    if isinstance(rule, Kinds) and kinds:
        for own in rule.rules.values():
            yield from leaves(own, path)
    elif isinstance(rule, dict):
        for key, inner in rule.items():
            if path or key not in HISTORIES:
                yield from leaves(inner, (*path, key), kinds)
    else:
        yield path, rule


@pytest.mark.parametrize("route", ROUTES)
def test_false_and_zero_are_values(outcome, route):
    plain, lost = outcome(route, {}), []
    for path in [("temprature",), *(path for path, _ in leaves(ROUTES[route][0], kinds=False))]:
        for value in (False, 0):
            for key in reversed(path):
                value = {key: value}
            if path == ("n_predict",):  # another name for max_tokens, which would come first
                value["max_tokens"] = None
            if outcome(route, value) == plain and ".".join(path) not in OFF_BY_DEFAULT.split():
                lost.append(value)
    assert lost == []


@pytest.mark.parametrize("route", ROUTES)
def test_every_applied_field_is_read(outcome, route, monkeypatch):
    read = set()

    def watch(method, count):
        original = getattr(Fields, method)

        def watched(self, *args, **keywords):
            read.update(re.sub(r"\[\d+]", "", self._prefix) + key for key in args[:count])
            return original(self, *args, **keywords)

        monkeypatch.setattr(Fields, method, watched)

    for method, count in [("take", 1), ("one_of", 1), ("pass_through", None)]:
        watch(method, count)
    for fields in [{}, *KINDS[route]]:
        assert outcome(route, fields)[0] == 200
    honoured = {".".join(path) for path, rule in leaves(ROUTES[route][0]) if rule is APPLIED}
    assert honoured - read == set()


@pytest.mark.parametrize("on", [False, True])
@pytest.mark.parametrize(
    "switch",
    [
        lambda on: {"enable_thinking": on},
        lambda on: {"think": on},
        lambda on: {"thinking": {"type": "enabled" if on else "disabled"}},
        lambda on: {"reasoning": {"enabled": on}},
        lambda on: {"think": on, "chat_template_kwargs": {"enable_thinking": on}},
    ],
)
def test_the_common_switches_for_thinking(outcome, switch, on):
    status, unapplied, options, _ = outcome("chat/completions", switch(on))
    assert (status, unapplied, options.thinking) == (200, None, on)


def test_switches_that_disagree_are_refused(outcome):
    assert outcome("chat/completions", {"think": False, "enable_thinking": True})[0] == 400
    assert outcome("chat/completions", {"think": "low"})[2].reasoning_effort == "low"


@pytest.mark.parametrize("skip", [False, True])
def test_special_tokens_are_kept_on_request(app, skip):
    body = {"model": "m", "prompt": "Hi", "max_tokens": 1, "logit_bias": {"1": 100}}
    with http_client(app) as http:
        answer = http.post("/v1/completions", json=body | {"skip_special_tokens": skip})
    assert answer.json()["choices"][0]["text"] == ("" if skip else "<|im_start|>")
