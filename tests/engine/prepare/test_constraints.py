import calendar
import contextlib
import enum
import json
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamabind as lb
from llamabind.engine.prepare import constraints
from llamabind.engine.tasks.choices import probabilities
from tests.support import spell, worker_of

# Closing marks are favoured and digits are not, so that most hot samples end.
ENDING = {18: 6, 77: 4, 109: 4} | dict.fromkeys(range(32, 42), -20)
HOT = {"temperature": 1.5, "max_tokens": 120, "logit_bias": ENDING}


def holding(schema, name="a"):
    return {"type": "object", "properties": {name: schema}, "required": [name]}


def bounded(kind):
    ends = st.tuples(st.integers(-50, 50), st.integers(2, 99), st.booleans())
    return ends.map(
        lambda e: {
            "type": kind,
            "exclusiveMinimum" if e[2] else "minimum": e[0],
            "maximum": e[0] + e[1],
        }
    )


WRITABLE = st.characters(codec="utf-8", max_codepoint=0x1FFFF)  # the vocabulary lacks some bytes
LEAVES = st.one_of(
    st.sampled_from([{"type": "boolean"}, {"type": "null"}, {"type": "string", "format": "date"}]),
    bounded("integer"),
    bounded("number"),
    st.integers(0, 6).map(lambda n: {"type": "string", "minLength": n // 2, "maxLength": n}),
    st.lists(st.text(WRITABLE, max_size=4) | st.integers(-9, 9), min_size=1, max_size=3).map(
        lambda v: {"enum": v}
    ),
    st.sampled_from([r"^\d{3}$", "^[a-c]{1,2}-x$"]).map(lambda p: {"type": "string", "pattern": p}),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.builds(
            lambda item, n: {"type": "array", "items": item, "minItems": n, "maxItems": n + 1},
            inner,
            st.integers(0, 2),
        ),
        st.dictionaries(st.text(WRITABLE, max_size=3), inner, max_size=3).map(
            lambda p: {"type": "object", "properties": p, "required": list(p)[:2]}
        ),
        st.lists(inner, min_size=1, max_size=2).map(lambda options: {"anyOf": options}),
    ),
    max_leaves=4,
)


def test_every_finished_answer_validates(llm):
    finished = []

    @settings(max_examples=40)
    @given(SCHEMAS, st.integers(0, 2**32))
    def check(schema, seed):
        for generation in [
            llm.generate("JSON:", schema=schema, seed=seed + i, **HOT) for i in range(2)
        ]:
            result = generation.result()
            finished.append(result.finish_reason == "stop")
            if finished[-1]:
                assert result.parsed == json.loads(result.text)
                jsonschema.validate(
                    result.parsed, schema, format_checker=jsonschema.FormatChecker()
                )

    check()
    assert sum(finished) > 0.8 * len(finished)


TREE = {
    "$defs": {
        "n": {
            "type": "object",
            "properties": {
                "kids": {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 1}
            },
            "required": ["kids"],
        }
    },
    "$ref": "#/$defs/n",
}
ENFORCED = {
    "digits": holding({"type": "string", "pattern": r"\d{3}", "maxLength": 8}),
    "unanchored": holding({"type": "string", "pattern": "abc", "maxLength": 8}),
    "empty object": {"type": "object", "properties": {}},
    "long string": holding({"type": "string", "maxLength": 50_000}),
    "recursive": TREE,
    "bounds": holding({"type": "number", "exclusiveMinimum": 0.25, "maximum": 0.5}),
    "non-ASCII": holding({"enum": ["鱻", "Zoë 🧑‍🚀"]}, "clé 測"),
    "control token": {"const": "<|im_end|>"},
    "keys that are keywords": holding(holding({"type": "null"}, "properties"), "not"),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_schemas_that_work(llm, name):
    result = llm.chat("Reply in JSON.", schema=ENFORCED[name], seed=1, **HOT).result()
    assert result.finish_reason == "stop"
    jsonschema.validate(result.parsed, ENFORCED[name])


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("pattern", {"type": "string", "pattern": "^(ab$"}),
        ("maximum", {"type": "integer", "minimum": 5, "maximum": 1}),
        ("type", {"type": "text"}),
        ("$ref", {"$ref": "other.json"}),
    ],
)
def test_schemas_that_name_the_keyword(llm, keyword, schema):
    wrapped = holding(schema) | {"x-guidance": {"lenient": True}}
    with pytest.raises(lb.InvalidInputError, match=re.escape(f"{keyword!r} at #/properties/a")):
        llm.chat("Hi", schema=wrapped).result()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^(?=a)a+$"}, "aa", "b"),
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"type": "string"}}, 1, "a"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1),
        ({"propertyNames": {"maxLength": 1}}, {"b": 1}, {"bc": 1}),
        ({"dependentRequired": {"b": ["c"]}}, {"c": 1}, {"b": 1}),
    ],
)
def test_what_no_grammar_enforces_is_validated(llm, quick, schema, good, bad):
    def answer(value):
        steps = spell(quick, json.dumps({"a": value}))
        return llm.chat("Hi", schema=holding(schema), sampler=steps).result().parsed

    assert answer(good) == {"a": good}
    with pytest.raises(lb.AnswerError, match="at #/properties/a") as caught:
        answer(bad)
    assert json.loads(caught.value.partial.text) == {"a": bad}


def test_an_unknown_format_is_an_annotation(llm, quick):
    schema = {"type": "string", "format": "colour"}
    assert llm.chat("Hi", schema=schema, sampler=spell(quick, '"red"')).result().parsed == "red"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Home(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(ge=0, le=120)
    home: Home


@dataclass
class Pet:
    colour: Colour
    size: tuple[bool, Literal["s", "m"]]
    owner: Person
    note: Annotated[bool | None, "A description"]
    friend: "Pet | None" = None
    toys: list[Colour] = field(default_factory=list)


def test_classes(llm):
    person = (
        llm.chat("Ann, 31, lives in Paris. Give JSON.", schema=Person, temperature=0)
        .result()
        .parsed
    )
    assert (person.age, person.home) == (31, Home(city="Paris"))
    pet = (
        llm.chat("Describe a pet.", schema=Pet, seed=2, **HOT | {"max_tokens": 400}).result().parsed
    )
    assert [type(value) for value in (pet, pet.colour, pet.size, pet.owner.home)] == [
        Pet,
        Colour,
        tuple,
        Home,
    ]
    cut = llm.chat("Hi", schema=Person, max_tokens=3).result()
    assert (cut.parsed, cut.finish_reason, len(cut.tokens)) == (None, "length", 3)


def test_a_type_with_no_json_form_is_refused(llm):
    @dataclass
    class Odd:
        data: memoryview

    with pytest.raises(lb.InvalidInputError, match=r"Odd has no JSON form.*memoryview"):
        llm.chat("Hi", schema=Odd)


def test_regex_masks_before_top_k_and_shares_a_batch(llm):
    free = llm.generate("The capital of France is", temperature=0, max_tokens=1)
    bound = llm.generate("The capital of France is", regex=r"\d{3}/[a-f]", top_k=1)
    assert re.fullmatch("[0-9]{3}/[a-f]", bound.result().text)
    assert free.result().text == " Paris"
    with pytest.raises(lb.InvalidInputError, match="regex cannot be enforced"):
        llm.generate("Hi", regex="(a").result()


def test_forced_tokens_take_one_step(make, monkeypatch):
    llm, steps = make(), []
    step = worker_of(llm).runner.step
    monkeypatch.setattr(
        worker_of(llm).runner, "step", lambda spans: steps.append(spans) or step(spans)
    )
    result = llm.generate(
        "Hi", regex="[ab], which is a rather long and entirely fixed piece of text: [cd]"
    ).result()
    assert len(result.tokens) > 12
    assert len(steps) <= 4


def test_compiled_constraints_are_cached_within_a_bound(make):
    llm = make()
    for n in [0, *range(constraints.CACHED + 5)]:
        llm.generate("Hi", regex=f"a{n}[bc]", max_tokens=0).result()
    info = llm._dispatcher.preparer._compiler._compile.cache_info()
    assert (info.hits, info.currsize) == (1, constraints.CACHED)


def test_choice_probabilities_are_those_of_whole_labels(smol):
    prompt, labels = (
        smol.tokenize("The capital of France is"),
        [" Paris", " Paris, Texas", " the city of Lyon"],
    )
    with lb.Engine(smol, n_ctx=256) as llm:
        whole = [
            math.exp(sum(llm.score(prompt + smol.tokenize(t))[len(prompt) - 1 :])) for t in labels
        ]
        result = llm.generate(
            prompt, choices=labels, temperature=0, logprobs=1, cache=False
        ).result()
        assert not any(
            slot.scope.private and slot.tokens
            for slot in worker_of(llm).call(lambda: worker_of(llm).cache.slots)
        )
    whole[0] -= whole[1]
    assert result.choice_probs == pytest.approx(
        {t: p / sum(whole) for t, p in zip(labels, whole, strict=True)}, rel=0.05
    )
    assert (result.text, result.finish_reason, result.logprobs[0].text) == (
        " Paris",
        "stop",
        " Paris",
    )


def test_nested_labels():
    shares = probabilities(
        [[1], [1, 2], [1, 2, 3], [4]], [math.log(p) for p in (0.5, 0.3, 0.1, 0.5)]
    )
    assert shares == pytest.approx([0.2, 0.2, 0.1, 0.5])


def test_choices_are_sampled_by_their_probability(llm):
    options = {"choices": ["Heads", "Tails"], "temperature": 50, "min_p": 0, "top_p": 1}
    assert {g.result().text for g in [llm.chat("Toss.", seed=i, **options) for i in range(12)]} == {
        "Heads",
        "Tails",
    }
    with pytest.raises(lb.InvalidInputError, match="twice"):
        llm.chat("Hi", choices=["a", "a"])


@pytest.mark.parametrize(("kind", "rest"), [("date", ""), ("date-time", "T10:00:00Z")])
def test_only_dates_that_exist_can_be_written(quick, kind, rest):
    compiler = constraints.Compiler(quick._weights)
    for year in (0, 1, 4, 400, 1900, 2000, 2023, 2024, 9999):
        for month, day in [(1, 1), (2, 19), (2, 28), (2, 29), (4, 31), (12, 31)]:
            matcher = compiler.matcher({"type": "string", "format": kind}, None)
            text = f'"{year:04}-{month:02}-{day:02}{rest}"'
            with contextlib.suppress(lb.InvalidInputError):
                for token in quick.tokenize(text, add_special=False):
                    matcher.accept(token)
                text = None
            exists = year > 0 and day <= calendar.monthrange(year, month)[1]
            assert (text is None) == exists, (year, month, day)
