"""The forms that a tool's parameters take."""

import copy
import json

import pytest

import llamabind as lb
from llamabind.chat.tools import definitions
from llamabind.chat.tools.tool_parameters import simplified
from llamabind.schema import references
from tests.chat.test_tools import JSON_CALL
from tests.engine.prepare.test_bounds import chain, holding, tool
from tests.support import script, template

SEA = {"type": "string", "enum": ["calm", "rough"]}
NULL, TO_SEA = {"type": "null"}, {"$ref": "#/$defs/Sea"}


def anywhere(anything):
    return holding(
        v=anything,
        w={"type": "array", "items": anything},
        x={"anyOf": [NULL, anything]},
        y=holding(z={"$ref": "#/$defs/Any"}),
    ) | {"$defs": {"Any": anything}}


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it"])
def test_true_is_the_empty_schema(make, shallow, name):
    llm = make(shallow, chat_template=template(name))
    true, empty = (llm.chat_tokens("Hi", tools=[tool(anywhere(x))]) for x in (True, {}))
    assert true == empty


def test_false_allows_nothing(make, shallow):
    llm = make(shallow, chat_template=template("Qwen-Qwen2.5-7B-Instruct"))
    pair = {"type": "array", "prefixItems": [True, NULL], "items": False}
    offered = tool({"properties": {"v": False, "pair": pair}})
    offered["function"]["name"] = "weather"

    def dictate(arguments):
        steps = script(shallow, JSON_CALL(json.dumps(arguments)))
        return llm.chat("Hi", tools=[offered], sampler=steps, max_tokens=99).result().tool_calls

    assert dictate({"pair": [1, None]})[0].arguments == {"pair": [1, None]}
    with pytest.raises(lb.AnswerError, match="properties/v"):
        dictate({"v": 1})


def simple(parameters):
    tools = definitions.check([tool(parameters)])
    before = copy.deepcopy(tools)
    [result] = simplified(tools)
    assert tools == before
    return result["function"]["parameters"]


@pytest.mark.parametrize(
    ("given", "more"),
    [
        (TO_SEA, {}),
        ({"allOf": [TO_SEA], "description": "Waves"}, {"description": "Waves"}),
        ({"anyOf": [TO_SEA, NULL], "default": None}, {"nullable": True, "default": None}),
        (SEA | {"type": ["string", "null"]}, {"nullable": True}),
        ({"oneOf": [{"const": "calm"}, {"const": "rough"}, NULL]}, {"nullable": True}),
    ],
)
def test_simplified_has_plain_types_and_enums(given, more):
    schema = holding(a={"type": "array", "items": given}) | {"$defs": {"Sea": SEA}}
    assert simple(schema) == holding(a={"type": "array", "items": SEA | more})


def test_a_recursive_definition_is_written_out_once():
    to_node = {"$ref": "#/$defs/Node"}
    node = holding(sea=TO_SEA, left=to_node, right=to_node)
    result = simple(holding(a=to_node) | {"$defs": {"Node": node, "Sea": SEA}})
    assert result["properties"]["a"] == holding(sea=SEA, left=to_node, right=to_node)
    assert result["$defs"]["Node"] == node


def test_inlining_is_bounded():
    doubling = chain(200, lambda next: {"properties": {"a": next, "b": next}})
    assert len(json.dumps(simple(doubling))) < 2 * references.MAX_INLINED


@pytest.mark.parametrize(
    ("reference", "around"),
    [
        ("#/$defs/a~1b%20c", {"$defs": {"a/b c": SEA}}),
        ("#/components/Sea", {"components": {"Sea": TO_SEA}, "$defs": {"Sea": SEA}}),
        ("#sea", {"$defs": {"x": {"items": [SEA | {"$anchor": "sea"}]}}}),
        ("a/sea", {"$defs": {"x": SEA | {"$id": "a/sea"}, "y": NULL | {"$id": "b/sea"}}}),
    ],
)
def test_a_reference_means_what_json_schema_says(reference, around):
    assert simple(holding(a={"$ref": reference}) | around)["properties"]["a"] == SEA


@pytest.mark.parametrize("reference", ["#/$defs/gone", "#gone", "other.json", "#/required/x", 1])
def test_a_reference_to_nothing_is_refused(reference):
    with pytest.raises(lb.InvalidInputError, match="points to nothing"):
        simple(holding(a={"$ref": reference}))
