"""An MCP server on stdio, whose tools come in two pages and have awkward names."""

import asyncio
import os

import mcp_types as types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

ANY = {"type": "object"}
PRICE = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}
ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
PAGES = {
    None: [
        types.Tool(name="get-price", description="Prices.", input_schema=ITEM, output_schema=PRICE)
    ],
    "2": [types.Tool(name=name, input_schema=ANY) for name in ("pid", "fail", "picture", "exit")],
}


async def list_tools(context, params):
    cursor = params and params.cursor
    return types.ListToolsResult(tools=PAGES[cursor], next_cursor=None if cursor else "2")


async def call_tool(context, params):
    if params.name == "exit":
        os._exit(1)
    if params.name == "get-price":
        price = {"cents": len(params.arguments["item"])}
        return types.CallToolResult(content=[], structured_content=price)
    if params.name == "picture":
        return types.CallToolResult(content=[types.ImageContent(data="AA==", mime_type="a/b")])
    text = str(os.getpid()) if params.name == "pid" else "Sold out."
    return types.CallToolResult(
        content=[types.TextContent(text=text)], is_error=params.name == "fail"
    )


server = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())
