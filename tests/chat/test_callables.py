"""Partials, objects, pydantic classes, async functions and MCP servers as tools."""

import asyncio
import functools
import sys
import threading
from pathlib import Path

import pydantic
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

import llamabind as lb
from llamabind.chat import tools
from llamabind.testing import scripted_engine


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


def test_what_a_partial_binds_is_hidden_and_cannot_be_overridden():
    tool = functools.partial(orders, "db", user="ann")
    [described] = tools.check([tool])
    assert described["function"]["parameters"]["properties"] == {
        "count": {"type": "integer", "description": "How many."}
    }
    assert "secret" not in str(described)
    good, bad = contents(
        lb.run_tools([call("orders", count=2), call("orders", count=2, user="bob")], [tool])
    )
    assert (good, bad.startswith("Error: wrong arguments. user")) == ("db: 2 of ann", True)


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
            raise KeyError("gone")

        def block() -> bool:
            return barrier.wait(20) in (0, 1)

        return await lb.arun_tools(
            list(map(call, ["wait", "block", "block", "arrive"])), [wait, arrive, block]
        )

    assert contents(asyncio.run(main())) == ["true", "true", "true", "Error: KeyError: 'gone'"]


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
