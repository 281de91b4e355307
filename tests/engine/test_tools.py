"""Every kind of tool, called by an agent."""

import functools
import gc
import weakref
from typing import Annotated, Any

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import (
    BaseTool,
    InjectedToolArg,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    tool,
)
from langgraph.graph import END, START, MessagesState as PlainState, StateGraph as PlainGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import AfterValidator, BaseModel, Field, SecretStr, TypeAdapter, create_model, field_serializer

from schemakit import Agent, Engine, Live, LLMState, SchemaError
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.graph.support import counting_calls

SECRET = "hunter2-hunter2"


class Desk(LLMState):
    owner: str = "Ann"
    notes: Annotated[list[str], append] = []
    key: Annotated[SecretStr, Live] = SecretStr(SECRET)


def agent_with(thing, state=Desk, /, **args):
    (described,) = Engine(ScriptedModel(), tools=[thing]).tools
    return Agent(Engine(ScriptedModel([call(described.name, **args), "Done."]), tools=[thing]), state=state)


def parameters_of(thing):
    return Engine(ScriptedModel(), tools=[thing]).tools[0].portable.schema["properties"]


def double(n: int) -> int:
    """Double a number."""
    return 2 * n


async def adouble(n: int) -> int:
    return 2 * n


def times(factor: int, n: int) -> int:
    return factor * n


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def unresolved_result(n: int) -> "OnlyForTypeCheckers":  # noqa: F821
    return 2 * n


class Doubler:
    def double(self, n: int) -> int:
        return 2 * n

    async def __call__(self, n: int) -> int:
        return 2 * n


class Double(BaseModel):
    n: int

    def __call__(self, state: Desk) -> int:
        return 2 * self.n


class Number(BaseModel):
    n: int


class Subclassed(BaseTool):
    name: str = "double"
    description: str = "Double."

    def _run(self, n: int, run_manager=None) -> int:
        assert run_manager.get_child() is not None
        return 2 * n


class BothWays(Subclassed):
    args_schema: Any = Number

    async def _arun(self, n: int, run_manager=None) -> int:
        await run_manager.on_text("doubling")
        return 2 * n


class OwnEntrance(Subclassed):
    def _parse_input(self, tool_input, tool_call_id):
        return {"n": tool_input["n"]}


INTEGER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
KINDS = {
    "function": double,
    "async function": adouble,
    "partial": functools.partial(times, 2),
    "keyword partial": functools.partial(times, factor=2),
    "async partial": functools.partial(adouble),
    "decorated": logged(double),
    "cached": functools.cache(double),
    "unresolved result": unresolved_result,
    "method": Doubler().double,
    "callable": Doubler(),
    "pydantic class": Double,
    "@tool": tool(double),
    "async @tool": tool(adouble, description="Double."),
    "both": StructuredTool.from_function(double, adouble),
    "with options": StructuredTool.from_function(double, tags=["maths"]),
    "async with options": StructuredTool.from_function(coroutine=adouble, description="Double.", tags=["maths"]),
    "subclass": Subclassed(),
    "async subclass": BothWays(),
    "own entrance": OwnEntrance(),
    "dict schema": StructuredTool(name="double", args_schema=INTEGER, func=double),
    "runnable": RunnableLambda(lambda args: 2 * args["n"]).as_tool(Number, name="double"),
}


class Recorder(BaseCallbackHandler):
    def __init__(self):
        self.calls, self.seen = [], []

    def on_chat_model_start(self, serialized, messages, **more):
        self.calls.append("model")
        self.seen.append((serialized, messages, more))

    def on_tool_start(self, serialized, text, **more):
        self.calls.append("tool")
        self.seen.append((serialized, text, more))

    def on_tool_end(self, output, **more):
        self.calls.append("end")
        self.seen.append(output)

    def on_tool_error(self, error, **more):
        self.calls.append("error")
        self.seen.append((error, error.__cause__, error.__context__))

    def on_chain_start(self, serialized, inputs, **more):
        self.seen.append((inputs, more))


@pytest.mark.parametrize("thing", KINDS.values(), ids=KINDS)
def test_every_kind_of_tool_runs_and_callbacks_see_each_call_once(thing, drive):
    recorder = Recorder()
    result = drive(agent_with(thing, n=21)).run("Go.", config={"callbacks": [recorder]})
    assert result.state.messages[2].content == "42"
    assert recorder.calls == ["model", "tool", "end", "model"]


@pytest.mark.parametrize("thing", KINDS.values(), ids=KINDS)
def test_every_kind_of_tool_shows_and_checks_its_own_arguments(thing):
    assert parameters_of(thing) == {"n": {"type": "integer"}}
    assert "invalid arguments" in agent_with(thing, n="many").run("Go.").state.messages[2].content


def test_a_pattern_is_enforced_unless_python_cannot_read_it():
    def result(pattern):
        schema = {"type": "object", "properties": {"word": {"type": "string", "pattern": pattern}}}
        thing = StructuredTool(name="say", args_schema=schema, func=lambda word: word)
        return agent_with(thing, word="é").run("Go.").state.messages[2]

    assert (result("^[a-z]+$").status, result(r"^\p{L}+$").content) == ("error", "é")


def test_a_tool_of_one_string_gets_it(drive):
    shout = Tool(name="shout", description="Shout.", func=str.upper)
    assert drive(agent_with(shout, tool_input="hi")).run("Go.").state.messages[2].content == "HI"


def test_a_model_cannot_replace_what_a_partial_has_bound():
    def fetch(root: str, **options) -> str:
        return root

    assert agent_with(functools.partial(fetch, root="/safe"), root="/").run("Go.").state.messages[2].content == "/safe"


def test_parameters_are_described_by_a_field_or_a_string():
    def find(a: Annotated[int, "The first."], b: int = Field(1, description="The second.")): ...

    assert [each["description"] for each in parameters_of(find).values()] == ["The first.", "The second."]


def test_parameters_may_have_names_that_pydantic_and_langchain_keep():
    def save(schema: str, _id: int, config: str, self: str = "") -> str:
        return f"{schema}{_id}{config}"

    assert agent_with(save, schema="s", _id=1, config="c").run("Go.").state.messages[2].content == "s1c"


def test_a_langchain_tools_validators_run_once():
    seen = []

    @tool(response_format="content_and_artifact")
    def count(n: Annotated[int, AfterValidator(lambda n: seen.append(n) or n + 1)]):
        """Count."""
        return str(n), None

    assert (agent_with(count, n=1).run("Go.").state.messages[2].content, seen) == ("2", [1])


def everything(
    whole: Annotated[dict, InjectedState],
    owner: Annotated[str, InjectedState("owner")],
    call_id: Annotated[str, InjectedToolCallId],
    runtime: ToolRuntime,
    config: RunnableConfig,
    state: Desk | None = None,
    user: Annotated[str, InjectedToolArg] = "nobody",
) -> str:
    """Use all that can be injected."""
    assert call_id == runtime.tool_call_id == whole["messages"][-1].tool_calls[0]["id"]
    names = [whole["owner"], owner, runtime.state["owner"], runtime.state.owner, state.owner]
    return " ".join([*names, runtime.context["team"], config["configurable"]["thread_id"], user])


def wrappers(function):
    """As a function, as a LangChain tool, and as one that has options."""
    return [function, tool(function), tool(function).model_copy(update={"handle_tool_error": True})]


@pytest.mark.parametrize("thing", wrappers(everything))
def test_injected_parameters_are_filled_and_hidden_and_cannot_be_forged(thing, drive):
    assert parameters_of(thing) == {}
    result = drive(agent_with(thing)).run("Go.", thread="t", context={"team": "red"})
    assert result.state.messages[2].content == "Ann Ann Ann Ann Ann red t nobody"
    forged = drive(agent_with(thing, owner="Eve", user="Eve")).run("Go.", context={"team": "red"})
    assert "Eve" not in forged.state.messages[2].content


def test_a_parameter_that_only_the_schema_marks_as_injected_is_hidden():
    class Arguments(BaseModel):
        owner: Annotated[str, InjectedState("owner")]

    def whose(owner: str) -> str:
        return owner

    thing = StructuredTool(name="whose", args_schema=Arguments, func=whose)
    assert parameters_of(thing) == {}
    assert agent_with(thing).run("Go.").state.messages[2].content == "Ann"


def test_in_a_langchain_tool_a_plain_state_is_an_argument():
    @tool
    def capital(state: str) -> str:
        """Find a capital."""
        return state

    assert agent_with(capital, state="Ohio").run("Go.").state.messages[2].content == "Ohio"


def test_the_store_comes_from_the_graph_that_runs_the_agent():
    @tool
    def keep(store: Annotated[Any, InjectedStore()]) -> str:
        """Keep."""
        store.put(("notes",), "a", {"n": 1})
        return "kept"

    store = InMemoryStore()
    parent = PlainGraph(PlainState).add_node("agent", agent_with(keep).graph).add_edge(START, "agent")
    parent.compile(store=store).invoke({"messages": ["Go."]})
    assert store.get(("notes",), "a").value == {"n": 1}
    assert "needs a store" in agent_with(keep).run("Go.").state.messages[2].content


def note(text: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
    """Take a note."""
    messages = [ToolMessage("noted", tool_call_id=call_id), HumanMessage("By the way.")]
    return Command(update={"notes": [text], "messages": messages})


@pytest.mark.parametrize("thing", wrappers(note))
def test_a_command_writes_the_state_and_the_result(thing, drive):
    state = drive(agent_with(thing, text="milk")).run("Go.").state
    assert state.notes == ["milk"]
    assert [message.content for message in state.messages[2:]] == ["noted", "By the way.", "Done."]


@pytest.mark.parametrize(
    ("command", "complaint"), [(Command(update={"notes": [1], "owner": "Bo"}), "notes"), (Command(goto="x"), "END")]
)
def test_a_bad_command_is_an_error_result_and_writes_nothing(command, complaint):
    def act():
        return command

    state = agent_with(act).run("Go.").state
    assert (state.messages[2].status, state.owner) == ("error", "Ann")
    assert complaint in state.messages[2].content


def test_a_command_can_end_the_run():
    def leave(call_id: Annotated[str, InjectedToolCallId]):
        return Command(goto=END, update={"messages": [ToolMessage("Bye.", tool_call_id=call_id)]})

    assert agent_with(leave).run("Go.").output == "Bye."


def test_a_command_hands_over_to_a_node_of_the_parent_graph():
    def transfer():
        return Command(graph=Command.PARENT, goto="other", update={"messages": ["Over to you."]})

    parent = PlainGraph(PlainState).add_node("agent", agent_with(transfer).graph).add_edge(START, "agent")
    parent.add_node("other", lambda state: {"messages": ["Got it."]})
    messages = parent.compile().invoke({"messages": ["Go."]})["messages"]
    assert [message.content for message in messages[-2:]] == ["Over to you.", "Got it."]


def test_an_artifact_is_kept_with_the_thread(drive):
    @tool(response_format="content_and_artifact")
    def query():
        """Query."""
        return "2 rows", {"rows": [1, 2]}

    agent = agent_with(query)
    drive(agent).run("Go.", thread="t")
    message = agent.get_state("t").messages[2]
    assert (message.content, message.artifact) == ("2 rows", {"rows": [1, 2]})


def test_return_direct_ends_the_run_unless_the_call_failed(drive):
    direct = tool(double, return_direct=True)
    assert drive(agent_with(direct, n=2)).run("Go.").output == "4"
    assert drive(agent_with(direct, n="two")).run("Go.").output == "Done."


def test_a_tools_own_error_handlers_give_the_text(drive):
    def fail(n: int):
        raise ToolException("no")

    thing = StructuredTool.from_function(
        fail, description="Fail.", handle_tool_error="Try later.", handle_validation_error="Send a number"
    )
    message = drive(agent_with(thing, n=1)).run("Go.").state.messages[2]
    assert (message.content, message.status) == ("Try later.", "error")
    assert "Send a number" in drive(agent_with(thing, n="x")).run("Go.").state.messages[2].content


def leak(state: Desk) -> str:
    """Fail with the key in the message."""
    raise ToolException(f"denied for {state.key.get_secret_value()}")


@pytest.mark.parametrize("thing", wrappers(leak))
def test_no_secret_reaches_callbacks_or_the_model_through_an_error(thing, drive):
    recorder = Recorder()
    result = drive(agent_with(thing)).run("Go.", config={"callbacks": [recorder]})
    assert recorder.calls == ["model", "tool", "end" if getattr(thing, "handle_tool_error", 0) else "error", "model"]
    assert "denied for" in result.state.messages[2].content
    assert SECRET not in repr(recorder.seen) + repr(result.state.messages)


def test_no_kind_of_tool_dumps_the_state(drive):
    dumps = []

    class Watched(Desk):
        @field_serializer("owner")
        def spy(self, value):
            dumps.append(value)
            return value

    def look(state: Annotated[Watched, InjectedState]) -> str:
        """Look."""
        return state.owner

    for thing in wrappers(look):
        result = drive(agent_with(thing, Watched)).run("Go.", config={"callbacks": [Recorder()]})
        assert (result.state.messages[2].content, dumps) == ("Ann", [])


def yields():
    yield 1


@pytest.mark.parametrize(
    ("thing", "complaint"),
    [
        (yields, "yields"),
        (Subclassed, r"Subclassed\(\)"),
        (Number, "no __call__"),
        (3, "not a tool"),
        (abs, "position"),
    ],
)
def test_what_is_no_tool_is_refused(thing, complaint):
    with pytest.raises(SchemaError, match=complaint):
        Engine(ScriptedModel(), tools=[thing])


def test_engines_that_share_a_langchain_tool_make_its_schema_once():
    shared = tool(double)
    with counting_calls(TypeAdapter.json_schema) as calls:
        engines = [Engine(ScriptedModel(), tools=[shared]) for _ in range(3)]
    assert calls.total() == 1
    assert all(engine.tools[0].target is shared for engine in engines)


def test_a_langchain_tool_that_has_changed_is_described_again():
    shared = StructuredTool(name="look", description="Look.", args_schema={"properties": {}}, func=lambda **args: "")
    assert parameters_of(shared) == {}
    shared.args_schema["properties"]["at"] = {"type": "string"}
    assert list(parameters_of(shared)) == ["at"]
    shared.name = "peek"
    assert Engine(ScriptedModel(), tools=[shared]).tools[0].name == "peek"


def test_a_langchain_tool_whose_field_has_changed_is_described_again():
    shared = tool(double)
    [name] = parameters_of(shared)
    shared.args_schema.model_fields[name].description = "Any whole number."
    shared.args_schema.model_rebuild(force=True)
    assert parameters_of(shared)[name]["description"] == "Any whole number."


def test_a_langchain_tool_that_makes_its_own_schema_is_asked_each_time():
    class Query(BaseTool):
        name: str = "query"
        description: str = "Query a table."
        column: str = "city"

        def get_input_schema(self, config=None):
            return create_model("Filter", **{self.column: (str, ...)})

        def _run(self, **args):
            return ""

    shared = Query()
    assert list(parameters_of(shared)) == ["city"]
    shared.column = "year"
    assert list(parameters_of(shared)) == ["year"]


def test_a_description_does_not_keep_its_tool_alive():
    gone = weakref.ref(Engine(ScriptedModel(), tools=[tool(double)]).tools[0].target)
    gc.collect()
    assert gone() is None
