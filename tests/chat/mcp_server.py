"""An MCP server on stdio, which lists one tool on each page."""

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

NAMES = ["shout", "fail", "draw", "gh/list", "gh_list"]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


async def list_tools(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    tool = types.Tool(name=NAMES[page], description=f"Tool {page}.", input_schema=SCHEMA)
    following = str(page + 1) if page + 1 < len(NAMES) else None
    return types.ListToolsResult(tools=[tool], next_cursor=following)


async def call_tool(context, params):
    content = [types.TextContent(type="text", text=params.arguments["text"].upper())]
    if params.name == "draw":
        content.append(types.ImageContent(type="image", data="AAAA", mime_type="image/png"))
    data = {"shout": {"result": content[0].text}, "gh/list": {"ids": [7, None]}}.get(params.name)
    if params.name == "gh/list":
        private = types.Annotations(audience=["user"])
        content.append(types.TextContent(type="text", text="private", annotations=private))
        content.append(types.ImageContent(type="image", data="AAAA", mime_type="image/svg+xml"))
    is_error = params.name == "fail"
    return types.CallToolResult(content=content, structured_content=data, is_error=is_error)


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
