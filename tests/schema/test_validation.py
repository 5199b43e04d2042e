"""A finished answer is valid, and a valid reply is returned as it was written."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.schema import validation
from tests.engine.prepare.test_constraints import holding
from tests.support import spell

WORDS = st.text("abc é", max_size=4)
# Pairs of a schema and a value, which is often at the schema's edge and may lie outside it.
LEAVES = st.one_of(
    st.tuples(
        st.fixed_dictionaries(
            {
                "type": st.sampled_from(["number", "integer"]),
                "maximum": st.sampled_from([0.5, 1, 7]),
            },
            optional={"exclusiveMinimum": st.sampled_from([-1, 0])},
        ),
        st.sampled_from([0, 1, -1, 7, 0.25, 0.5]),
    ),
    st.tuples(st.integers(1, 3).map(lambda n: {"type": "string", "maxLength": n}), WORDS),
    st.tuples(st.just({"enum": [1776, "a", None]}), st.sampled_from([1776, 17, "a", None])),
    st.tuples(st.just({"type": "object", "properties": {}}), st.just({"page": 2})),
)


def arrays(pairs):
    schemas, values = map(list, zip(*pairs, strict=True))
    closings = [{}, {"items": False}, {"unevaluatedItems": False}, {"uniqueItems": True}]
    return st.tuples(
        st.sampled_from([{"type": "array", "prefixItems": schemas} | end for end in closings]),
        st.sampled_from([values, [*values, values[0]]]),
    )


CASES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).flatmap(arrays)
        | inner.map(lambda pair: (holding(pair[0]), {"a": pair[1]}))
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def dictate(shallow):
    with lb.Engine(shallow, n_ctx=512, threads=1) as llm:

        def dictate(schema, value, **options):
            steps = spell(shallow, json.dumps(value, ensure_ascii=False))
            return llm.generate(
                "A", schema=schema, sampler=steps, max_tokens=99, **options
            ).result()

        yield dictate


def test_a_result_is_valid_and_a_valid_reply_is_unchanged(dictate):
    outcomes = set()

    @settings(max_examples=150)
    @given(CASES)
    def check(case):
        schema, value = case
        validator = jsonschema.Draft202012Validator(schema)
        try:
            result = dictate(schema, value)
        except (lb.AnswerError, lb.InvalidInputError):  # refused at the end, or on the way
            outcomes.add("refused")
            assert not validator.is_valid(value)
        else:
            outcomes.add("returned")
            assert result.finish_reason == "length" or validator.is_valid(result.parsed)
            assert result.parsed == value or not validator.is_valid(value)

    check()
    assert outcomes == {"refused", "returned"}


@pytest.mark.parametrize(
    ("schema", "value", "options"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, 0, {}),
        ({"type": "array", "prefixItems": [{"const": 1}], "unevaluatedItems": False}, [1, 2], {}),
        ({"enum": [1776, 1789]}, 1776, {"stop": "7"}),
    ],
)
def test_what_a_grammar_lets_through_is_an_error(dictate, schema, value, options):
    with pytest.raises(lb.AnswerError):
        dictate(schema, value, **options)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "number", "multipleOf": 0.01}, 0.07),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5),
        ({"type": "array", "items": [{"const": 1}], "additionalItems": {"const": 2}}, [1, 2]),
        ({"type": "string", "pattern": r"^\p{L}\u{21}\x{3F}\z"}, "é!?"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "type": "integer"}, 3),
    ],
)
def test_validation_takes_what_the_grammar_takes(dictate, schema, value):
    assert dictate(holding(schema), {"a": value}).parsed == {"a": value}


def test_an_object_may_have_as_many_optional_properties_as_the_limit(dictate):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(2000)}}
    assert dictate(schema, {"p7": None, "p1999": None}).parsed == {"p7": None, "p1999": None}


class Leaf(pydantic.BaseModel):
    op: Literal["leaf"] = "leaf"


class Minus(pydantic.BaseModel):
    of: "Term"
    op: Literal["minus"] = "minus"


class Root(pydantic.BaseModel):
    of: "Term"
    op: Literal["root"] = "root"


Term = Annotated[Leaf | Minus | Root, pydantic.Field(discriminator="op")]


def term(depth, innermost="leaf"):
    return {"of": term(depth - 1, innermost), "op": "root"} if depth else {"op": innermost}


def test_a_recursive_tagged_union_is_validated_in_linear_time():
    schema = pydantic.TypeAdapter(Term).json_schema()
    assert validation.first_error(term(40), schema) is None
    assert validation.first_error(term(40, "twig"), schema)[1] == ["oneOf"]


@pytest.mark.parametrize("more", [{}, {"x-order": 1}])
def test_the_json_schema_of_a_recursive_tagged_union_is_enforced(dictate, more):
    schema = pydantic.TypeAdapter(Term).json_schema()
    schema["$defs"]["Root"]["properties"]["of"] |= more
    assert dictate(schema, term(3)).parsed == term(3)
