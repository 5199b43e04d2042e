"""Random calls on every template that upstream ships: dictated, parsed, and rendered again.

The template itself shows how its model writes a call, so no format is spelled out here.
"""

import json
import os
import random
import re

import pytest

import llamabind as lb
from tests.chat.test_calls import HI, KINDS, tool_of
from tests.chat.test_message_rewrites import TEMPLATES
from tests.chat.test_tools import FAMILIES
from tests.support import script

NESTED = {
    "array": lambda rng: ({"items": {"type": "integer"}}, [KINDS["integer"](rng), -1]),
    "object": lambda rng: (
        {"properties": {"x": {"type": "number"}, "y": {"type": "string"}}, "required": ["x", "y"]},
        {"x": KINDS["number"](rng), "y": KINDS["string"](rng)},
    ),
    "open object": lambda rng: ({"type": "object", "properties": {}}, {"page": 2}),
    "text or list": lambda rng: (
        {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]},
        rng.choice([["a", "b"], ["a", "b"], "[a] b"]),
    ),
}
# In their own vocabularies these end a reply. In ours most are only text.
TURN_ENDS = [
    *("<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|call|>", "<|observation|>", "<|role_end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|END_OF_TURN_TOKEN|>", "<seed:eos>"),
    *("<end_of_sentence>", "<|end_of_msg|>", "<|end_of_text|>", "<end_of_turn>", "<SPECIAL_12>"),
    *("<|tool_response>", "</assistant>", "[e~[", "<|content_model_end_sampling|>", "[21 C]"),
    *("<｜end▁of▁sentence｜>", "<｜hy_eos", "<|begin|>tool", "\n\n<sep>", "\n\nUser:"),
    "<|message_sep|>\n\nfunction result",
]
# Where upstream's grammar steers the model from the template's spelling to one of its own.
RESPELLINGS = {
    "Mistral-Small-3.2-24B-Instruct-2506": ("[CALL_ID]", "[ARGS][CALL_ID]"),
    "Apriel-1.6-15b-Thinker-fixed": (', "id": "call00001"', ""),
    "unsloth-Apriel-1.5": (', "id": "call00001"', ""),
    "LFM2.5-VL": ('="a "b" \\c"', '="a \\"b\\" \\\\c"'),
    "MiniMax-M3": ("]<]minimax[>[<page>2]<]minimax[>[</page>", '{"page": 2}'),
}
LEAVES_OUT_NULL = {"MiniMax-M3"}
# Upstream's grammar lets these write only a string, where a parameter may be one.
PREFER_STRINGS = ("MiniMax-M3", "deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4")

# The rest run in `make test-slow`.
ALWAYS = {
    *FAMILIES,
    "openbmb-MiniCPM5-1B",
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "LFM2.5-8B-A1B",
}
CASES = [
    pytest.param(path, id=path.stem, marks=() if path.stem in ALWAYS else pytest.mark.slow)
    for path in TEMPLATES
]


def random_call(rng, kinds):
    """A tool, and arguments for it in another order."""
    properties, values = {}, {}
    for key, kind in zip("abcdefghi", rng.sample(kinds, len(kinds)), strict=False):
        rest, values[key] = NESTED[kind](rng) if kind in NESTED else ({}, KINDS[kind](rng))
        properties[key] = rest if " " in kind else {"type": kind} | rest
    order = rng.sample(list(values), len(values))
    return tool_of(properties, rng.sample(order, 3)), {key: values[key] for key in order}


def exchange(call_id, arguments):
    call = {"id": call_id, "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": call_id, "content": "21 C"}
    return [{"role": "assistant", "tool_calls": [call]}, answer]


def reply_between(prompt, later, arguments):
    """What a model must write after `prompt`, for its history to be rendered as `later`."""
    shared = os.path.commonprefix([prompt, later])  # noqa: RUF071, these are not paths
    reply = later[len(re.sub(r"[<\[][^<>\[\]\n]*$", "", shared)) :]  # from a tag's start
    ends = (reply.find(end, reply.index("weather")) for end in TURN_ENDS)
    reply = reply[: min((end for end in ends if end >= 0), default=None)]
    # Some templates print a bare value as Python does, where the format's grammar wants JSON.
    for value in arguments.values():
        if not isinstance(value, str):
            printed = repr(value).replace("\\\\", "\\")
            bare = rf"(?<=[>\n]){re.escape(printed)}(?=[<\n])"
            reply = json.dumps(value, ensure_ascii=False).join(re.split(bare, reply))
    return reply.rstrip()


@pytest.mark.parametrize("path", CASES)
def test_nothing_changes_on_the_way(shallow, path):
    """A value that the template garbles cannot come back from the reply that is cut from its prompt."""
    kinds = [kind for kind in KINDS | NESTED if kind != "null" or path.stem not in LEAVES_OUT_NULL]
    if path.stem.startswith(PREFER_STRINGS):
        kinds.remove("text or list")
    tool, arguments = random_call(random.Random(path.stem), kinds)
    options = {"tools": [tool], "thinking": False}
    # After a past call, so that both prompts are rewritten alike.
    chat = [HI, *exchange("call00000", {"a": 1}), {"role": "assistant", "content": "Warm."}, HI]
    with lb.Engine(shallow, n_ctx=4096, chat_template=path.read_text("utf-8"), threads=1) as llm:

        def rendered(*more):
            return shallow.detokenize(llm.chat_tokens([*chat, *more], **options), special=True)

        prompt, (said, answer) = rendered(), exchange("call00001", arguments)
        reply = reply_between(prompt, rendered(said, answer), arguments)
        steps = script(shallow, reply.replace(*RESPELLINGS.get(path.stem, ("", ""))))
        result = llm.chat(chat, sampler=steps, max_tokens=900, **options).result()
        [call] = result.tool_calls
        assert json.dumps(call.arguments, sort_keys=True) == json.dumps(arguments, sort_keys=True)
        later = rendered(result.message, answer | {"tool_call_id": call.id})
        again = reply_between(prompt, later, arguments)
        if len(call.id) == len("call00001"):  # a shorter one is a count, that the model wrote
            again = again.replace(call.id, "call00001")
        assert again[again.index("weather") :] == reply[reply.index("weather") :]
