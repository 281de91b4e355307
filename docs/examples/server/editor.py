"""An agent for a server. Run `langgraph dev` or `aegra serve --host 127.0.0.1` in this directory.

The model is a script, so the example needs no key. It understands "review <module>" and "publish".
"""

from typing import Annotated

from langchain_core.messages import BaseMessage, ToolCall

from schemakit import Agent, Engine, Key, LLMState, Update
from schemakit.plugins import Approval, Keys
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call


class Review(LLMState):
    module: Annotated[str, Key]


class Desk(LLMState):
    author: str = "anonymous"
    published: Annotated[list[str], append] = []


def publish(title: str, state: Desk) -> Update:
    """Publish the report."""
    return Update("Published.", published=[f"{title}, by {state.author}"])


def as_reviewer(prompt: list[BaseMessage]) -> str:
    return f"{prompt[0].text} This is look number {sum(message.type == 'human' for message in prompt)}."


def as_editor(prompt: list[BaseMessage]) -> str | ToolCall:
    match prompt[-1].type, prompt[-1].text.split():
        case "human", ["review", module]:
            return call("reviewer", module=module, task="Review it.")
        case "human", ["publish"]:
            return call("publish", title="Report")
        case "human", _:
            return "Say 'review <module>' or 'publish'."
    return prompt[-1].text


reviewer = Agent(
    Engine(ScriptedModel(as_reviewer), system="I review {module}."),
    name="reviewer",
    description="Reviews one module.",
    state=Review,
)
# The server brings its own storage, so the agent has no checkpointer.
editor = Agent(
    Engine(ScriptedModel(as_editor), tools=[publish]),
    name="editor",
    state=Desk,
    subagents=[reviewer],
    plugins=[Keys(), Approval(["publish"])],
)
graph = editor.graph
