import asyncio
import sys
from pathlib import Path

from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools

from schemakit import Agent, Engine
from tests.providers.mock import Call, MockProvider, Reply

SERVER = {"transport": "stdio", "command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
CLIENT = MultiServerMCPClient({"geometry": SERVER})


def area(*size):
    return Call("area", {"size": size, "scale": [{"key": "by", "value": 2}]})


def test_a_sync_run_calls_a_tool_of_a_stdio_server():
    with MockProvider(Reply(calls=[area(3, 4)]), "Done.") as provider:
        result = Agent(Engine(provider.openai(), tools=asyncio.run(CLIENT.get_tools()))).run("Go.")
    message = result.state.messages[2]
    assert (message.text, message.artifact) == ("24", {"structured_content": {"result": 24}})


def test_an_async_run_shares_a_session_and_gets_the_servers_errors_as_results():
    async def scenario(model):
        async with CLIENT.session("geometry") as session:
            return await Agent(Engine(model, tools=await load_mcp_tools(session))).arun("Go.")

    with MockProvider(Reply(calls=[area(3, 4), area(-1, 1), area(1)]), "Done.") as provider:
        good, failed, invalid = asyncio.run(scenario(provider.anthropic())).state.messages[2:5]
    assert (good.text, failed.status, invalid.status) == ("24", "error", "error")
    assert "a side is negative" in failed.text
    assert "invalid arguments" in invalid.text
