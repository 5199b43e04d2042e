"""Python types as answers and as tools' parameters."""

import datetime
import enum
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest

import llamabind as lb
from llamabind.chat.tools import definitions as tool_specs
from llamabind.schema import from_pydantic
from tests.support import ROOT, spell


class Colour(str, enum.Enum):
    red = "crimson"
    blue = "navy"


@dataclass
class Item:
    name: str


class Row(TypedDict):
    count: int


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (list[Item], '[{"name": "a"}, {"name": "b"}]', [Item("a"), Item("b")]),
        (Row, '{"count": 3}', {"count": 3}),
        (Colour, '"navy"', Colour.blue),
        (Item | Cat, '{"name": "a"}', Item("a")),
        (Pet, '{"kind": "dog", "good": true}', Dog(good=True)),
        (set[str], '["a", "b"]', {"a", "b"}),
        (dict[Colour, int], '{"crimson": 1, "navy": 2}', {Colour.red: 1, Colour.blue: 2}),
        (dict[int, bool], '{"-7": true}', {-7: True}),
        (datetime.date, '"2024-02-29"', datetime.date(2024, 2, 29)),
        (list[int], "[-9223372036854775808]", [-(2**63)]),
        (list[float], "[-1.7976931348623157e+308]", [-sys.float_info.max]),
    ],
)
def test_a_type_is_the_answer(llm, quick, kind, text, value):
    parsed = llm.chat("Hi", schema=kind, sampler=spell(quick, text)).result().parsed
    assert (parsed, type(parsed)) == (value, type(value))


def test_a_tagged_union_takes_no_invented_key(llm, quick):
    [comma] = quick.tokenize(",")
    options = {"logit_bias": {comma: 100}, "temperature": 0, "max_tokens": 60}
    result = llm.chat("A pet, as JSON", schema=Pet, **options).result()
    assert isinstance(result.parsed, Cat | Dog)
    assert result.text.count(":") == 2


def test_a_number_ends_though_the_model_likes_zeros(llm, quick):
    [zero], [point] = quick.tokenize("0"), quick.tokenize(".")
    share = Annotated[float, pydantic.Field(ge=0, le=1)]
    options = {"logit_bias": {zero: 100, point: 80}, "temperature": 0, "max_tokens": 60}
    result = llm.chat("Hi", schema=tuple[share], **options).result()
    assert (result.finish_reason, result.parsed) == ("stop", (0,))


def test_a_validator_that_refuses_is_an_answer_error(llm):
    def refuse(value):
        raise ValueError("never")

    with pytest.raises(lb.AnswerError, match="never") as caught:
        llm.chat("Hi", schema=Annotated[bool, pydantic.AfterValidator(refuse)]).result()
    assert caught.value.partial.text in ("true", "false")


def test_members_of_a_string_enum_mean_their_values(llm):
    assert set(llm.chat("Hi", choices=list(Colour)).result().choice_probs) == {"crimson", "navy"}


def book(day: datetime.date, seats: Annotated[int, pydantic.Field(description="How many")] = 1):
    """Book a table.

    Args:
        day: When to come.
    """
    return {"weekday": day.weekday(), "share": 6 // seats}


def test_descriptions_reach_the_model():
    [tool] = tool_specs.check([book])
    named = tool["function"]["parameters"]["properties"]
    assert tool["function"]["description"] == "Book a table."
    assert [named[key]["description"] for key in named] == ["When to come.", "How many"]


@pytest.mark.parametrize(
    ("name", "arguments", "content"),
    [
        ("book", {"day": "2024-02-29"}, '{"weekday": 3, "share": 6}'),
        ("book", {"day": "soon"}, "Error: wrong arguments. day:"),
        ("book", {"day": "2024-02-29", "more": 1}, "Error: wrong arguments. more:"),
        (
            "book",
            {"day": "2024-02-29", "seats": 0},
            "Error: the tool failed with ZeroDivisionError",
        ),
        ("print", {}, "Error: there is no tool 'print'"),
    ],
)
def test_run_tools_converts_calls_and_reports(name, arguments, content):
    [message] = lb.run_tools([lb.ToolCall("one", name, arguments)], [book])
    assert (message["role"], message["tool_call_id"]) == ("tool", "one")
    assert message["content"].startswith(content)


def test_a_uuid_has_its_version(llm):
    assert llm.chat("An id?", schema=pydantic.UUID4, seed=1).result().parsed.version == 4


TYPED = """
from dataclasses import dataclass
from typing import Any
from typing_extensions import assert_type
import llamabind as lb

@dataclass
class Item:
    name: str

async def use(llm: lb.Engine) -> None:
    assert_type(llm.chat("Hi", schema=Item).result().parsed, Item)
    assert_type((await llm.generate("Hi", schema=list[Item], seed=1)).parsed, list[Item])
    assert_type(llm.chat("Hi", schema={"type": "object"}).result().parsed, Any)
"""


@pytest.mark.parametrize(
    ("checker", "flags"),
    [
        ("mypy", ["--config-file=", "--follow-imports=silent"]),
        ("pyright", ["--pythonpath", sys.executable]),
    ],
)
def test_a_type_checker_knows_what_is_parsed(tmp_path, checker, flags):
    pytest.importorskip(checker)
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", checker, *flags, tmp_path / "typed.py"]
    env = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it looks for a newer release
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


class Branch(TypedDict, total=False):
    """A tree."""

    name: Annotated[str, "What it is called"]
    branches: list["Branch"]


@dataclass
class Garden:
    trees: dict[str, Branch]


def test_a_plain_typed_dict_works_at_any_depth_and_is_left_as_it_was():
    schema, parse = from_pydantic.of_type(Garden)
    tree = schema["$defs"]["Branch"]
    assert (tree["description"], "required" in tree) == ("A tree.", False)
    assert tree["properties"]["name"]["description"] == "What it is called"
    grown = parse('{"trees": {"oak": {"branches": [{"name": "low"}]}}}')
    assert grown == Garden({"oak": {"branches": [{"name": "low"}]}})
    with pytest.raises(ValueError, match="valid string"):
        parse('{"trees": {"oak": {"branches": [{"name": 1}]}}}')
    assert not hasattr(Branch, "__get_pydantic_core_schema__")
