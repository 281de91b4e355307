"""`ag-ui-langgraph` and CopilotKit's middleware give a front end the same from an agent as from `create_agent`."""

import asyncio
import json
from uuid import uuid4

import pytest
from ag_ui.core import Context, RunAgentInput, Tool, ToolMessage, UserMessage
from ag_ui.encoder import EventEncoder
from ag_ui_langgraph import LangGraphAgent
from copilotkit import CopilotKitMiddleware, LangGraphAGUIAgent
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, TodoListMiddleware, after_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from typing_extensions import TypedDict

from schemakit import Agent, Engine, LLMState, MultiAgent, SchemaWarning, UpdateError
from schemakit.testing import ScriptedModel

pytestmark = pytest.mark.filterwarnings(
    "ignore::langgraph.warnings.LangGraphDeprecationWarning",
    "error::schemakit.SchemaWarning",
    "ignore:.*expected CopilotContextItem, found Context:schemakit.SchemaWarning",
    "error:Pydantic serializer warnings",
)
THREAD = {"configurable": {"thread_id": "t"}}
WITH_COPILOT = [CopilotKitMiddleware()], LangGraphAGUIAgent
PAINT = Tool(name="paint", description="Paint the page.", parameters={"type": "object", "properties": {}})


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def confirm() -> str:
    """Ask the user."""
    return interrupt("Sure?")


def calls(*names, text=""):
    args = {"add": {"a": 1, "b": 2}}
    return AIMessage(text, tool_calls=[{"name": name, "args": args.get(name, {}), "id": name} for name in names])


def echo(prompt):
    return " / ".join(message.text for message in prompt if message.type == "human")


def control(model, middleware):
    return create_agent(model, [add, confirm], middleware=middleware, checkpointer=InMemorySaver())


class Tolerant(LLMState, extra="ignore"):
    pass


def ours(model, middleware, state=Tolerant):
    engine = Engine(model, tools=[add, confirm])
    return Agent(engine, plugins=middleware, state=state, checkpointer=InMemorySaver()).graph


class Page:
    """A front end. It sends back the messages and the state that it was last sent."""

    def __init__(self, build, script, middleware=(), adapter=LangGraphAgent, **options):
        self.model = ScriptedModel(script)
        self.graph = build(self.model, list(middleware), **options)
        self.adapter = adapter(name="agent", graph=self.graph)
        self.messages, self.state, self.events = [], {}, []

    def say(self, text, **request):
        self.messages.append(UserMessage(id=str(uuid4()), content=text))
        return self.send(**request)

    def send(self, **request):
        request = {"tools": [], "context": [], "forwarded_props": {}, **request}
        input = RunAgentInput(thread_id="t", run_id=str(uuid4()), messages=self.messages, state=self.state, **request)

        async def collect():
            return [event async for event in self.adapter.clone().run(input)]

        self.events = asyncio.run(collect())
        for event in self.events:
            assert event.type != "RUN_ERROR", event.message
            sent = json.loads(EventEncoder().encode(event).removeprefix("data: "))
            if event.type == "MESSAGES_SNAPSHOT":
                self.messages = list(event.messages)
            elif event.type == "STATE_SNAPSHOT":
                self.state = sent["snapshot"]
        return self

    @property
    def shown(self):
        return [
            (message.role, message.content or "", *(c.function.name for c in getattr(message, "tool_calls", ()) or ()))
            for message in self.messages
        ]

    def streamed(self, kind, field):
        return [getattr(event, field) for event in self.events if event.type == kind]


@pytest.fixture(params=[control, ours])
def build(request):
    return request.param


def test_a_page_is_sent_calls_results_and_tokens_turn_after_turn(build):
    page = Page(build, [calls("add"), "It is 3.", "Bye."]).say("Sum?")
    assert page.streamed("TOOL_CALL_START", "tool_call_name") == ["add"]
    assert page.streamed("TOOL_CALL_RESULT", "content") == ["3"]
    assert "".join(page.streamed("TEXT_MESSAGE_CONTENT", "delta")) == "It is 3."
    assert page.streamed("TEXT_MESSAGE_START", "message_id") == [page.messages[-1].id]
    assert page.say("Thanks.").shown == [
        ("user", "Sum?"),
        ("assistant", "", "add"),
        ("tool", "3"),
        ("assistant", "It is 3."),
        ("user", "Thanks."),
        ("assistant", "Bye."),
    ]


def test_forwarded_props_that_are_no_fields_are_dropped(build):
    page = Page(build, echo).say("Hi", forwarded_props={"streamSubgraphs": True, "theme": "dark"})
    assert page.shown == [("user", "Hi"), ("assistant", "Hi")]
    assert "theme" not in page.graph.get_state(THREAD).values


def test_without_extra_ignore_a_forwarded_prop_is_refused_by_name():
    page = Page(ours, echo, state=None).say("Hi")
    with pytest.raises(AssertionError, match="the input wrote 'theme'"):
        page.say("Again", forwarded_props={"theme": "dark"})


@pytest.mark.parametrize("copilot", [False, True])
def test_a_page_goes_on_from_a_node_that_it_names(build, copilot):
    page = Page(build, echo, *WITH_COPILOT if copilot else ()).say("a")
    assert page.say("b", forwarded_props={"nodeName": "tools"}).shown[-1] == ("assistant", "a / b")


@pytest.mark.parametrize("copilot", [False, True])
@pytest.mark.parametrize("turn", [0, 1, 2])
def test_an_edited_message_is_answered_in_place_of_all_that_followed_it(build, turn, copilot):
    page = Page(build, echo, *WITH_COPILOT if copilot else ()).say("a").say("b").say("c")
    page.messages[2 * turn :] = [UserMessage(id=page.messages[2 * turn].id, content="edited")]
    asked = [*"abc"[:turn], "edited"]
    assert page.send().shown[2 * turn :] == [("user", "edited"), ("assistant", " / ".join(asked))]
    assert page.say("d").shown[-1] == ("assistant", " / ".join([*asked, "d"]))


def test_a_pause_is_answered_by_a_later_request(build):
    page = Page(build, [calls("confirm"), "Done."]).say("Go.")
    assert "on_interrupt" in page.streamed("CUSTOM", "name")
    assert page.send(forwarded_props={"command": {"resume": "yes"}}).shown[2:] == [
        ("tool", "yes"),
        ("assistant", "Done."),
    ]


@pytest.mark.parametrize("text", ["", "Painting."])
def test_a_reply_whose_call_the_front_end_takes_ends_the_run(build, text):
    page = Page(build, [calls("paint", text=text), "It is red."], *WITH_COPILOT)
    page.say("Paint it.", tools=[PAINT], context=[Context(description="Colour", value="red")])
    assert page.shown == [("user", "Paint it."), ("assistant", text, "paint")]
    assert page.model.offered == [["add", "confirm", "paint"]]
    assert '"value": "red"' in page.model.prompts[0][0].text
    page.messages.append(ToolMessage(id="result", tool_call_id="paint", content="painted"))
    assert page.send(tools=[PAINT]).shown[2:] == [("tool", "painted"), ("assistant", "It is red.")]


def test_the_servers_calls_run_beside_the_front_ends(build):
    page = Page(build, [calls("paint", "add"), "Both."], *WITH_COPILOT)
    assert page.say("Go.", tools=[PAINT]).shown[1:] == [
        ("assistant", "", "paint", "add"),
        ("tool", "3"),
        ("assistant", "Both."),
    ]


def test_a_front_ends_call_beside_a_transfer_is_answered_before_the_next_agent_speaks():
    ended = []

    def noting(name):
        return after_agent(lambda state, runtime: ended.append(name), name=name)

    def team(model, middleware):
        members = [Agent(Engine(model), name=name, plugins=[*middleware, noting(name)]) for name in "ab"]
        options = {"plugins": [noting("team")], "state": Tolerant, "checkpointer": InMemorySaver()}
        return MultiAgent(members, mode="handoff", **options).graph

    page = Page(team, [calls("paint", "transfer_to_b"), "It is red."], *WITH_COPILOT).say("Go.", tools=[PAINT])
    assert page.shown[1:] == [("assistant", "", "paint", "transfer_to_b"), ("tool", "Transferred to b.")]
    assert ended == ["a", "team"]
    page.messages.append(ToolMessage(id="result", tool_call_id="paint", content="painted"))
    assert page.send(tools=[PAINT]).shown[3:] == [("tool", "painted"), ("assistant", "It is red.")]
    assert page.model.offered[-1] == ["transfer_to_a", "paint"]
    assert "painted" in [message.text for message in page.model.prompts[-1]]


def test_a_front_ends_call_from_before_a_transfer_reaches_the_page():
    def team(model, middleware):
        members = [Agent(Engine(model, tools=[add]), name=name, plugins=middleware) for name in "ab"]
        return MultiAgent(members, mode="handoff", state=Tolerant, checkpointer=InMemorySaver()).graph

    page = Page(team, [calls("paint", "add"), calls("transfer_to_b")], *WITH_COPILOT).say("Go.", tools=[PAINT])
    assert page.shown[1] == ("assistant", "", "paint", "add") and page.shown[-1] == ("tool", "Transferred to b.")


def test_middleware_reads_a_key_that_is_no_identifier(build):
    seen = []

    class Reader(AgentMiddleware):
        state_schema = TypedDict("Front", {"ag-ui": dict})

        def before_model(self, state, runtime):
            seen.append([each["name"] for each in state["ag-ui"]["tools"]])

    Page(build, echo, [Reader()]).say("Hi", tools=[PAINT], context=[Context(description="Colour", value="red")])
    assert seen == [["paint"]]


def test_a_middlewares_typeddict_may_lack_keys_but_a_wrong_value_gives_a_warning():
    graph = ours(ScriptedModel(echo), [CopilotKitMiddleware()])
    assert graph.invoke({"messages": "Hi", "copilotkit": {"actions": []}}, THREAD)["copilotkit"] == {"actions": []}
    with pytest.warns(SchemaWarning, match=r"copilotkit\.context"):
        graph.invoke({"messages": "Hi", "copilotkit": {"context": 7}}, THREAD)


def test_an_edit_writes_a_middlewares_field_but_not_a_misspelt_one():
    graph = ours(ScriptedModel(echo), [TodoListMiddleware()])
    graph.invoke({"messages": "Hi"}, THREAD)
    todos = [{"content": "Reply", "status": "pending"}]
    graph.update_state(THREAD, {"todos": todos, "theme": "dark"})
    assert graph.get_state(THREAD).values["todos"] == todos
    with pytest.raises(UpdateError, match="Did you mean 'todos'"):
        graph.update_state(THREAD, {"todo": []})
