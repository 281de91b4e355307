"""The same workload on frameworks that are not LangGraph, each with a scripted model of its own kind."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.workload import LOOP, calls_for, unique


def pydantic_ai(tools: Sequence[Any], turns: int) -> Callable[[], list[Any]]:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def reply(messages: list[Any], info: Any) -> ModelResponse:
        left = turns - len(messages) // 2
        parts: Any = (
            [ToolCallPart(name, args, unique()) for name, args in calls_for(left, 1)] if left else [TextPart("done")]
        )
        return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=10))

    agent = Agent(FunctionModel(reply), tools=tools)

    def run() -> list[Any]:
        result = LOOP.run_until_complete(agent.run("go", usage_limits=UsageLimits(request_limit=None)))
        return [part.content for m in result.all_messages() for part in m.parts if isinstance(part, ToolReturnPart)]

    return run


def openai_agents(tools: Sequence[Any], turns: int) -> Callable[[], list[Any]]:
    from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool, set_tracing_disabled
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    set_tracing_disabled(True)

    class Scripted(Model):
        async def get_response(self, system_instructions: Any, input: Any, *args: Any, **options: Any) -> ModelResponse:
            left = turns - len(input) // 2
            text = ResponseOutputText(type="output_text", text="done", annotations=[])
            output: Any = [
                ResponseFunctionToolCall(type="function_call", name=name, arguments=json.dumps(args), call_id=unique())
                for name, args in (calls_for(left, 1) if left else ())
            ] or [ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])]
            return ModelResponse(output=output, usage=Usage(), response_id=None)

        def stream_response(self, *args: Any, **options: Any) -> Any:
            raise NotImplementedError

    agent = Agent(name="agent", model=Scripted(), tools=[function_tool(tool) for tool in tools])

    def run() -> list[Any]:
        result = LOOP.run_until_complete(Runner.run(agent, "go", max_turns=turns + 1))
        return [item.output for item in result.new_items if item.type == "tool_call_output_item"]

    return run
