"""Partials, objects, pydantic classes, async functions and MCP servers as tools."""

import asyncio
import functools
import json
import sqlite3
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import pytest
from mcp import Client, ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

import llamabind as lb
from llamabind.chat.tools import definitions as tools
from llamabind.testing import scripted_engine
from tests.chat import mcp_server


def call(name, **arguments):
    return lb.ToolCall(name, name, arguments)


def contents(messages):
    return [message["content"] for message in messages]


def orders(connection: "Undefined", count: int, user: str) -> str:  # noqa: F821
    """List orders.

    Args:
        count: How many.
        user: Whose, which is a secret.
    """
    return f"{connection}: {count} of {user}"


class Counter:
    """Count on."""

    total = 0

    def __call__(self, step: int) -> int:
        self.total += step
        return self.total


class Booking(pydantic.BaseModel):
    """Book a table."""

    guests: int


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def bound():
    return functools.partial(orders, "db", user="ann")


def named():
    return functools.update_wrapper(bound(), orders)


class Shop:
    @passing_on
    def orders(self, count: int, user: str) -> str:
        """List orders.

        Args:
            count: How many.
        """
        return orders("db", count, user)

    of_ann = functools.partialmethod(orders, user="ann")


ORDERS_OF_ANN = bound()


class Logged:
    def __init__(self, function):
        self.function = function

    def __call__(self, **arguments):
        return self.function(**arguments)


def renamed(wrapper):
    return functools.update_wrapper(wrapper, orders)


@renamed
def counted(**arguments):
    counted.calls = getattr(counted, "calls", 0) + 1
    return ORDERS_OF_ANN(**arguments)


BOUND = {
    "renamed cache": renamed(functools.cache(bound())),
    "renamed decorator": renamed(passing_on(functools.cache(bound()))),
    "renamed function around an object": renamed(passing_on(Logged(bound()))),
    "renamed object": renamed(Logged(bound())),
    "renamed function that calls a global": counted,
    "partial": bound(),
    "named partial": named(),
    "cached partial": functools.cache(bound()),
    "cached named partial": functools.cache(named()),
    "decorated partial": passing_on(bound()),
    "decorated twice": passing_on(functools.cache(named())),
    "partial of a wrapper": functools.partial(
        passing_on(functools.partial(orders, "db")), user="ann"
    ),
    "narrower wrapper": functools.wraps(orders)(lambda count: orders("db", count, "ann")),
    "method": functools.partial(Shop().orders, user="ann"),
    "partialmethod": functools.cache(Shop().of_ann),
}


@pytest.mark.parametrize("of_ann", [bound(), functools.cache(bound()), passing_on(bound())])
def test_a_wrapper_that_may_or_may_not_call_a_partial_is_refused(of_ann):
    @renamed
    def either(**arguments):
        return (of_ann if arguments["count"] else orders)(**arguments)

    with pytest.raises(lb.InvalidInputError, match="which parameters"):
        tools.check([either])


def test_wrappers_that_refer_to_each_other_are_resolved():
    source = "def f(a: int): ...\n" + "".join(
        f"g{n} = wraps(f)(lambda a: ({', '.join(f'g{m}' for m in range(40))}, back))\n"
        for n in range(40)
    )
    scope = {"wraps": functools.wraps, "partial": functools.partial}
    exec(source + "back = partial(g0, a=1)", scope)
    assert list(tools.check([scope["g0"]])[0]["function"]["parameters"]["properties"]) == ["a"]


@pytest.mark.parametrize("kind", BOUND)
def test_what_is_bound_is_hidden_and_cannot_be_overridden(kind):
    [described] = tools.check([tool := BOUND[kind]])
    assert described["function"]["description"] == "List orders."
    assert described["function"]["parameters"]["properties"] == {
        "count": {"type": "integer", "description": "How many."}
    }
    assert "secret" not in str(described)
    good, bad = contents(
        lb.run_tools([call("orders", count=2), call("orders", count=2, user="bob")], [tool])
    )
    assert (good, bad.startswith("Error: wrong arguments. user")) == ("db: 2 of ann", True)


@pytest.mark.parametrize("run", [lb.run_tools, lambda *a: asyncio.run(lb.arun_tools(*a))])
def test_an_exception_s_text_goes_to_the_log_and_not_to_the_model(run, caplog):
    def connect() -> str:
        raise ConnectionError("postgres://ann:hunter2@db")

    def validate() -> str:
        return Booking(guests="hunter2")

    def refuse() -> str:
        raise lb.ToolError("No such order")

    offered = [connect, validate, refuse]
    assert contents(run([call(tool.__name__) for tool in offered], offered)) == [
        "Error: the tool failed with ConnectionError.",
        "Error: the tool failed with ValidationError.",
        "Error: No such order",
    ]
    assert [(r.levelname, "hunter2" in str(r.exc_info[1])) for r in caplog.records] == [
        ("ERROR", True)
    ] * 2


def test_an_object_and_a_pydantic_class():
    offered = [Counter(), Booking]
    functions = [tool["function"] for tool in tools.check(offered)]
    assert [(f["name"], f["description"]) for f in functions] == [
        ("Counter", "Count on."),
        ("Booking", "Book a table."),
    ]
    calls = [call("Counter", step=2), call("Counter", step=3), call("Booking", guests="4")]
    assert contents(lb.run_tools(calls, offered)) == ["2", "5", '{"guests": 4}']


def test_tools_run_side_by_side_and_async_ones_on_the_caller_s_loop():
    async def main():
        loop, met, barrier = asyncio.get_running_loop(), asyncio.Event(), threading.Barrier(2)

        async def wait() -> bool:
            await asyncio.wait_for(met.wait(), 20)
            return asyncio.get_running_loop() is loop

        async def arrive() -> None:
            met.set()
            raise lb.ToolError("gone")

        def block() -> bool:
            return barrier.wait(20) in (0, 1)

        return await lb.arun_tools(
            list(map(call, ["wait", "block", "block", "arrive"])), [wait, arrive, block]
        )

    assert contents(asyncio.run(main())) == ["true", "true", "true", "Error: gone"]


def test_an_mcp_server_s_tools():
    server = StdioServerParameters(
        command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
    )
    calls = [call(name, text="hi") for name in ("shout", "fail", "draw")]

    async def main(llm):
        async with (
            stdio_client(server, sys.__stderr__) as streams,
            ClientSession(*streams) as session,
        ):
            await session.initialize()
            offered = await lb.mcp_tools(session)
            return await lb.arun_tools((await llm.chat("Go", tools=offered)).tool_calls, offered)

    with scripted_engine([calls]) as llm:
        shouted, failed, drawn = contents(asyncio.run(main(llm)))
    assert (shouted, failed) == ("HI", "Error:\nHI")
    assert drawn[1] == {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def test_an_mcp_client_s_tools_and_all_that_they_return():
    async def main():
        async with Client(mcp_server.server) as client:
            offered = await lb.mcp_tools(client)
            names = [tool["function"]["name"] for tool in tools.check(offered)]
            return names, await lb.arun_tools([call("gh_list_", text="2 items")], offered)

    names, messages = asyncio.run(main())
    assert names == ["shout", "fail", "draw", "gh_list_", "gh_list"]
    text, note, data = contents(messages)[0].split("\n")
    assert (text, json.loads(data)) == ("2 ITEMS", {"ids": [7, None]})
    assert ("image/svg+xml" in note, "left out" in note, "AAAA" in note) == (True, True, False)


def test_stop_iteration_is_a_failure_like_any_other():
    def first() -> int:
        return next(iter([]))

    messages = asyncio.run(asyncio.wait_for(lb.arun_tools([call("first")], [first]), 20))
    assert contents(messages) == ["Error: the tool failed with StopIteration."]


def query(sql):
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    return connection.execute(sql)


@pytest.mark.parametrize("run", [lb.run_tools, lambda *a: asyncio.run(lb.arun_tools(*a))])
@pytest.mark.parametrize(
    ("make_result", "content"),
    [
        (lambda: query("select 1 a, 'x' b").fetchall(), '[{"a": 1, "b": "x"}]'),
        (lambda: query("select 1 a, 2 a").fetchone(), '[["a", 1], ["a", 2]]'),
        (lambda: query("select 1 a"), '[{"a": 1}]'),
        (lambda: pd.DataFrame({"n": range(99)}), "n\n" + "".join(f"{n}\n" for n in range(99))),
        (lambda: {"sums": pd.Series({"ann": 1}, name="n")}, '{"sums": ",n\\nann,1\\n"}'),
        (lambda: {"a": 1}.items(), '[["a", 1]]'),
        (lambda: pd.DataFrame({"n": [1]}).itertuples(index=False), '[{"n": 1}]'),
        (lambda: [{"day": pd.NaT}], '[{"day": null}]'),
        (lambda: np.array(["2024-01-01", "NaT"], "M8[ns]"), '["2024-01-01T00:00:00", null]'),
        (lambda: np.array([400], "m8[D]").astype("m8[ns]"), '["P1Y35D"]'),
        (lambda: np.array([(1, "x")], [("a", int), ("b", "U1")]), '[{"a": 1, "b": "x"}]'),
        (lambda: Path("a"), "a"),
        (lambda: [Counter()], "Error: the tool returned a Counter, which has no JSON form"),
    ],
)
def test_a_result_gives_its_data_or_an_error(run, make_result, content):
    def fetch() -> object:
        return make_result()

    assert contents(run([call("fetch")], [fetch]))[0].partition(". ")[0] == content
