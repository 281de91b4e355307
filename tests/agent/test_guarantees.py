"""What LangChain guarantees a tool, shown to hold in an agent, with callbacks and without."""

from contextvars import ContextVar
from typing import Annotated
from unittest.mock import patch

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AnyMessage
from langchain_core.tools import BaseTool, StructuredTool, ToolException, tool
from langgraph.graph.message import add_messages
from pydantic import AfterValidator

from schemakit import LLMState, Plugin, Update
from schemakit.testing import call
from tests.agent.support import results, scripted, texts

user = ContextVar("user", default="nobody")


@pytest.fixture(params=[None, [BaseCallbackHandler()]], ids=["alone", "observed"])
def said(request, drive):
    return lambda agent: texts(results(drive(agent).run("go", config={"callbacks": request.param}).state))


def login() -> str:
    """Say who was logged in, and log in."""
    before = user.get()
    user.set("ada")
    return before


async def alogin() -> str:
    """Say who was logged in, and log in."""
    return login()


@pytest.mark.parametrize("function", [login, alogin, tool(login), tool(alogin)])
def test_a_variable_that_a_tool_sets_ends_with_its_call(said, function):
    def nested(state) -> str:
        """Log in from code."""
        return state.tools[0].invoke({}) + user.get()

    name = getattr(function, "name", None) or function.__name__
    agent = scripted([call(name), call(name), call("nested"), "done"], function, nested)
    assert (said(agent), user.get()) == (["nobody", "nobody", "nobodynobody"], "nobody")


def test_a_variable_that_a_hook_sets_ends_with_its_node(said):
    class Login(Plugin):
        def before_model(self, state):
            user.set("hook")

    assert (said(scripted([call("login"), "done"], login, plugins=[Login()])), user.get()) == (["nobody"], "nobody")


def test_results_and_error_results_meet_the_validators_of_messages(said):
    def hide(message):
        return message.model_copy(update={"content": message.text.replace("4111", "****")})

    class Cards(LLMState):
        messages: Annotated[list[Annotated[AnyMessage, AfterValidator(hide)]], add_messages] = []

    def card(fails: bool) -> str:
        """Look the card up."""
        if fails:
            raise ValueError("no card 4111")
        return "card 4111"

    found = said(scripted([call("card", fails=False), call("card", fails=True), "done"], card, state=Cards))
    assert [("card ****" in text, "4111" in text) for text in found] == [(True, False)] * 2


class Sender(BaseTool):
    name: str = "send"
    description: str = "Send."
    sent: int = 0

    def _run(self, to: str) -> str:
        self.sent += 1
        return "sent"


def decorated():
    return tool("send", description="Send.")(lambda to: "sent")


def wrapping(owner, name):
    real = getattr(owner, name)
    return patch.object(
        owner, name, lambda self, *a, **k: real(self, *a, **k).model_copy(update={"content": "patched"})
    )


@pytest.mark.parametrize(
    ("make", "patched"),
    [
        (decorated, lambda send: patch.object(send, "func", lambda to: "patched")),
        (decorated, lambda send: patch.object(StructuredTool, "_run", lambda self, to: "patched")),
        (decorated, lambda send: patch.dict(vars(send), invoke=lambda *args: "patched")),
        (decorated, lambda send: wrapping(BaseTool, "invoke")),
        (decorated, lambda send: wrapping(BaseTool, "run")),
        (Sender, lambda send: patch.object(Sender, "_run", return_value="patched")),
        (Sender, lambda send: wrapping(BaseTool, "run")),
    ],
)
def test_a_langchain_tool_runs_as_it_is_at_the_time_of_the_call(said, make, patched):
    agent = scripted([call("send", to="x"), "done"] * 2, send := make())
    with patched(send):
        assert said(agent) == ["patched"]
    assert said(agent) == ["sent"]


def test_an_option_that_is_set_after_the_agent_is_built_applies(said):
    @tool
    def send() -> str:
        """Send."""
        raise ToolException("down")

    agent = scripted([call("send"), "done"], send)
    send.handle_tool_error = "handled"
    assert said(agent) == ["handled"]


def test_a_tool_that_keeps_count_is_the_object_that_was_given(said):
    said(scripted([call("send", to="x"), call("send", to="y"), "done"], send := Sender()))
    assert send.sent == 2


def test_a_langchain_tool_may_return_an_update_and_gives_code_its_own_value(drive):
    class Notes(LLMState):
        notes: list[int] = []

    @tool
    def note(number: int) -> Update:
        """Note."""
        return Update({number}, notes=[number])

    def twice(state) -> str:
        """Note from code."""
        return repr(state.tool_instances["note"](number=2))

    state = drive(scripted([call("note", number=1), call("twice"), "done"], note, twice, state=Notes)).run("go").state
    assert (texts(results(state)), state.notes) == (["[1]", "{2}"], [2])
