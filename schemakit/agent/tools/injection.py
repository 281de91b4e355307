"""The state, the tools and the runtime in the forms that code written for LangChain expects."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel

from schemakit.agent.build.toolbox import ToolEntry, wanted_state
from schemakit.agent.runtime.task import AgentTask
from schemakit.engine.tools.injection import Injection
from schemakit.engine.tools.tool import Tool
from schemakit.errors import SchemaError
from schemakit.schema.layout import Values, visible
from schemakit.schema.lending.loan import LazyValues
from schemakit.schema.markers import MIDDLEWARE
from schemakit.schema.state import StateSchema, layout_of

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

SET_TO_NONE = "keys_set_to_none"
"""A middleware's field is None until it is set, so this field lists those that a hook has set to None."""

_HIDDEN = "hidden"
_OF = "@"
_FIELDS = {"structured_response": "final_output"}
_BOOKKEEPING = ("run_record", SET_TO_NONE)


def field_named(key: str, member: str | None = None) -> str:
    """The field for a middleware's key, or for the copy of it that one member of a hand-off has to itself.

    Pydantic takes no field whose name starts with an underscore, so such a key gets a prefix.
    """
    name = _HIDDEN + key if key.startswith("_") else key
    return name if member is None else name + _OF + member


def field_for(key: str, task: AgentTask) -> str:
    """The field that a key stands for, to the agent that is speaking."""
    own = field_named(key, task.run.assembly.name)
    return own if own in task.layout.fields else field_named(key)


class StateDict(LazyValues):
    """The state as `create_agent` hands it out: a dict in which a key that was never set is absent."""

    def __getattr__(self, name: str) -> object:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    @classmethod
    def of(cls, task: AgentTask) -> StateDict:
        view, fields, values = Values(), task.layout.fields, visible(task.draft.values)
        for name, value in values.items():
            if name in _BOOKKEEPING:
                continue
            if fields[name].owner != MIDDLEWARE:
                view[name] = value
            elif value is not None or name in values.get(SET_TO_NONE, ()):
                key, _, member = name.partition(_OF)
                if member in ("", task.run.assembly.name):
                    view[key.removeprefix(_HIDDEN) if key.startswith(_HIDDEN + "_") else key] = value
        if not isinstance(output := values.get("final_output"), str | None):
            view["structured_response"] = output
        return cls(view, lambda key, value: task.loan.lend(_FIELDS.get(key) or field_for(key, task), value))


def as_traced(input: object) -> object:
    """A node's input as callbacks get it. Tracers look for the messages in a dict, so a state becomes one."""
    if not isinstance(input, StateSchema):
        return input
    dumped = {name for name, spec in layout_of(type(input)).held.items() if not spec.info.exclude}
    values = {name: value for name, value in input.__peek__().items() if name in dumped}
    return StateDict(values, lambda name, _: input[name])


def as_langchain(task: AgentTask, entry: ToolEntry) -> BaseTool:
    """A LangChain tool as it is, unless plugins judge calls: then a twin that cannot be invoked past them."""
    run, tool = task.run, entry.tool
    hooks, is_theirs = run.hooks, tool.route == "langchain_tool"
    if is_theirs and not (run.is_overseen or hooks.allows or hooks.before_tool or hooks.before_write):
        return tool.target  # type: ignore[no-any-return]
    handle = task.definition.handles[tool.name].bound(task)
    if is_theirs:
        kept = ("extras", "metadata", "tags", "return_direct", "response_format")
        vars(handle).update({name: getattr(tool.target, name) for name in kept})
    return handle


def tool_runtime(task: AgentTask, config: RunnableConfig, call_id: str) -> Any:
    from langgraph.prebuilt import ToolRuntime

    runtime = task.context.runtime
    shared = ("context", "store", "stream_writer", "execution_info", "server_info")
    about = {name: getattr(runtime, name) for name in shared}
    entries = task.run.assembly.entries.values()
    tools = [as_langchain(task, entry) for entry in entries if entry.tool.route != "parse_output"]
    return ToolRuntime(state=StateDict.of(task), config=config, tool_call_id=call_id, tools=tools, **about)


def injected_into(tool: Tool, task: AgentTask, config: RunnableConfig, call_id: str) -> Values:
    def value_of(injection: Injection) -> object:
        match injection.kind:
            case "state" | "injected_state" if injection.field:
                return task.state()[injection.field]
            case "state" | "injected_state":
                wanted = wanted_state(injection.annotation)
                if wanted and (injection.kind == "state" or issubclass(wanted, BaseModel)):
                    return task.definition.view(wanted).given(task.draft.values, task.live, task.loan)
                return task.state() if injection.kind == "state" else StateDict.of(task)
            case "runtime":
                return tool_runtime(task, config, call_id)
            case "store":
                if (store := task.context.runtime.store) is None and not injection.optional:
                    raise SchemaError(f"tool {tool.name!r} needs a store. Run the agent in a graph that has one")
                return store
        return call_id if injection.kind == "call_id" else config

    return {name: value_of(injection) for name, injection in tool.injected.items() if injection.kind != "unfilled"}
