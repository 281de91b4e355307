"""Each middleware does to an agent what it does to `create_agent`: same prompts, tools, pauses, messages and fields."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired

import pytest
from deepagents.middleware import FilesystemMiddleware
from deepagents.middleware.patch_tool_calls import PatchToolCallsMiddleware
from langchain.agents import create_agent, middleware as lc
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core.decisions import BaseDecisionModel, ClassifierResponse
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from schemakit import Agent, Engine
from schemakit.testing import ScriptedModel
from tests.providers.mock import MockProvider

pytestmark = pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainBetaWarning")


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
def contact(name: str) -> str:
    """Look up a contact."""
    return f"{name}@example.com"


@tool
def fail() -> str:
    """Always fail."""
    raise ConnectionError("down")


@tool
def dump() -> str:
    """Give a lot of text."""
    return "line\n" * 400


TOOLS = [add, contact, fail, dump]


def call(name, id, /, **args):
    return {"type": "tool_call", "name": name, "args": args, "id": id}


def always(reply):
    return ScriptedModel(lambda prompt: reply)


class Classifier(BaseDecisionModel):
    model: str = "fixed"
    answer: dict

    @property
    def _provider(self):
        return "fixed"

    def _classify(self, state, questions):
        return ClassifierResponse(model=self.model, answers=dict.fromkeys(questions, self.answer))

    async def _aclassify(self, state, questions):
        return self._classify(state, questions)


class Logged(lc.AgentState):
    log: Annotated[list[str], lambda old, new: old + new]
    mood: NotRequired[str | None]


class Logger(lc.AgentMiddleware):
    state_schema = Logged

    def before_agent(self, state, runtime):
        return {"log": [f"{self.name} starts, mood set: {'mood' in state}"], "mood": None}

    def before_model(self, state, runtime):
        return {"log": [f"{self.name} before, mood {state['mood']}"]}

    def after_model(self, state, runtime):
        return {"log": [f"{self.name} after"]}

    def after_agent(self, state, runtime):
        return {"log": [f"{self.name} ends"]}

    def wrap_model_call(self, request, handler):
        return lc.ExtendedModelResponse(handler(request), Command(update={"log": [f"{self.name} wraps"]}))

    async def awrap_model_call(self, request, handler):
        return lc.ExtendedModelResponse(await handler(request), Command(update={"log": [f"{self.name} wraps"]}))


class SecondLogger(Logger):
    pass


class Twice(lc.AgentMiddleware):
    def wrap_model_call(self, request, handler):
        handler(request)
        return handler(request)

    async def awrap_model_call(self, request, handler):
        await handler(request)
        return await handler(request)


def jumping(hook, to, after, message=None):
    """Middleware that jumps when the last message says `after`."""

    def jump(state, runtime):
        if state["messages"][-1].text == after:
            return {"jump_to": to, "messages": [message.model_copy()] if message else []}
        return None

    return [hook(can_jump_to=[to])(jump)]


@lc.dynamic_prompt
def counted(request):
    return f"There are {len(request.messages)} messages."


@dataclass
class Case:
    middleware: Any
    """Makes the list anew, given a directory."""
    script: list
    inputs: list = field(default_factory=lambda: ["Go."])
    answer: Any = None


SUM, SUM_AGAIN, ANN = call("add", "c1", a=1, b=2), call("add", "c2", a=3, b=4), call("contact", "c3", name="ann")
TODOS = call("write_todos", "t1", todos=[{"content": "Add", "status": "in_progress"}])
WRITE, READ = call("write_file", "f1", file_path="/a.txt", content="one"), call("read_file", "f2", file_path="/a.txt")
EDIT = call("edit_file", "f3", file_path="/a.txt", old_string="one", new_string="two")
SEARCH = call("search_tools", "s1", query="add numbers")
EDITED = {"type": "edit", "edited_action": {"name": "contact", "args": {"name": "bo"}}}
QUICKLY = {"initial_delay": 0, "jitter": False}
ROUTE = {"type": "choice", "choice": "small", "probabilities": {"small": 1.0}, "confidence": 1.0}
REFUSAL = AIMessage([{"type": "refusal", "reason": "No."}], response_metadata={"output_version": "v1"})


def summarising():
    return lc.SummarizationMiddleware(always("A summary."), trigger=("messages", 4), keep=("messages", 2))


def asking(**options):
    return lambda _: [lc.HumanInTheLoopMiddleware({"add": True}, **options)]


CASES = {
    "summarization": Case(lambda _: [summarising()], [SUM, SUM_AGAIN, ANN, "Done."]),
    "context editing": Case(
        lambda _: [lc.ContextEditingMiddleware(edits=[lc.ClearToolUsesEdit(trigger=1, keep=1)])], [SUM, ANN, "Done."]
    ),
    "model retry": Case(lambda _: [lc.ModelRetryMiddleware(**QUICKLY)], [ConnectionError("busy"), SUM, "Done."]),
    "model retry gives up": Case(lambda _: [lc.ModelRetryMiddleware(max_retries=1, **QUICKLY)], [TimeoutError()] * 2),
    "fallback": Case(lambda _: [lc.ModelFallbackMiddleware(always("Fell back."))], [SUM, ConnectionError("busy")]),
    "refusal": Case(lambda _: [lc.ModelRefusalMiddleware()], [REFUSAL]),
    "router": Case(
        lambda _: [
            lc.ModelRouterMiddleware(
                choices={"small": lc.ModelChoice(always("Routed."), "Easy.")},
                instructions="Pick.",
                classifier=Classifier(answer=ROUTE),
            )
        ],
        [],
    ),
    "auto mode": Case(
        lambda _: [lc.AutoModeMiddleware(tools=["add"], classifier=Classifier(answer={"type": "noul", "noul": 0.9}))],
        [[SUM, ANN], "Done."],
    ),
    "model limit": Case(
        lambda _: [lc.ModelCallLimitMiddleware(run_limit=2, thread_limit=3)], [SUM, SUM_AGAIN, ANN], ["Go.", "More."]
    ),
    "model limit raises": Case(lambda _: [lc.ModelCallLimitMiddleware(run_limit=1, exit_behavior="error")], [SUM]),
    "tool limits": Case(
        lambda _: [
            lc.ToolCallLimitMiddleware(tool_name="add", run_limit=1),
            lc.ToolCallLimitMiddleware(thread_limit=3),
        ],
        [[SUM, SUM_AGAIN], "Done.", call("add", "c4", a=0, b=0), ANN, call("dump", "c5"), "Done."],
        ["Go.", "More."],
    ),
    "tool limit ends": Case(lambda _: [lc.ToolCallLimitMiddleware(run_limit=1, exit_behavior="end")], [SUM, SUM_AGAIN]),
    "tool retry": Case(lambda _: [lc.ToolRetryMiddleware(**QUICKLY)], [call("fail", "c1"), "Done."]),
    "tool retry raises": Case(lambda _: [lc.ToolRetryMiddleware(on_failure="error", **QUICKLY)], [call("fail", "c1")]),
    "tool error": Case(lambda _: [lc.ToolErrorMiddleware(lambda e, r: repr(e))], [call("fail", "c1"), "Done."]),
    "emulator": Case(lambda _: [lc.LLMToolEmulator(tools=["add"], model=always("99"))], [[SUM, ANN], "Done."]),
    "selector": Case(
        lambda _: [lc.LLMToolSelectorMiddleware(model=always(call("ToolSelectionResponse", "x", tools=["add"])))],
        [SUM, "Done."],
    ),
    "tool search": Case(
        lambda _: [lc.ToolSearchMiddleware(searchable_tools=["add"], loading="bind", search_tool_name="search_tools")],
        [SEARCH, SUM, "Done."],
    ),
    "tool search by dispatch": Case(
        lambda _: [
            lc.ToolSearchMiddleware(searchable_tools=["add"], loading="dispatch", search_tool_name="search_tools")
        ],
        [SEARCH, call("call_tool", "c1", name="add", arguments={"a": 1, "b": 2}), "Done."],
    ),
    "pii": Case(
        lambda _: [
            lc.PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
            lc.PIIMiddleware("ip", strategy="hash"),
        ],
        [ANN, "Write to bo@example.com."],
        ["I am cy@example.com at 10.0.0.1."],
    ),
    "pii blocks input": Case(lambda _: [lc.PIIMiddleware("email", strategy="block")], [], ["I am cy@example.com."]),
    "pii blocks a result": Case(
        lambda _: [lc.PIIMiddleware("email", strategy="block", apply_to_tool_results=True)], [ANN, "Done."]
    ),
    "todos": Case(
        lambda _: [lc.TodoListMiddleware()], [TODOS, [{**TODOS, "id": "t2"}, {**TODOS, "id": "t3"}], "Done."]
    ),
    "approve": Case(asking(), [[SUM, ANN], "Done."], answer={"decisions": [{"type": "approve"}]}),
    "reject": Case(asking(), [[SUM, ANN], "Done."], answer={"decisions": [{"type": "reject", "message": "No."}]}),
    "edit": Case(asking(), [SUM, "Done."], answer={"decisions": [EDITED]}),
    "approve per call": Case(asking(interrupt_mode="per_call"), [[SUM, ANN], "Done."], answer={"type": "approve"}),
    "file search": Case(
        lambda root: [lc.FilesystemFileSearchMiddleware(root_path=str(root), use_ripgrep=False)],
        [[call("glob_search", "g1", pattern="*.txt"), call("grep_search", "g2", pattern="needle")], "Done."],
    ),
    "shell": Case(
        lambda root: [lc.ShellToolMiddleware(root)],
        [call("shell", "s1", command="export WORD=kept"), call("shell", "s2", command="echo $WORD"), "Done."],
    ),
    "filesystem": Case(
        lambda _: [FilesystemMiddleware()],
        [[WRITE, call("write_file", "f0", file_path="/b.txt", content="b")], EDIT, "Done.", READ, "Done."],
        ["Go.", "More."],
    ),
    "filesystem evicts": Case(
        lambda _: [FilesystemMiddleware(tool_token_limit_before_evict=100)], [call("dump", "c1"), "Done."]
    ),
    "patched calls": Case(
        lambda _: [PatchToolCallsMiddleware()], ["Done."], [["Go.", AIMessage("", tool_calls=[SUM])]]
    ),
    "order of hooks": Case(lambda _: [Logger(), SecondLogger(), counted], [SUM, "Done.", "Again."], ["Go.", "More."]),
    "a second attempt": Case(lambda _: [Twice(), Logger()], ["First.", "Second."]),
    "jump to the end": Case(lambda _: jumping(lc.before_agent, "end", "Go.", AIMessage("Blocked.")), []),
    "jump to the tools": Case(
        lambda _: jumping(lc.before_model, "tools", "Go.", AIMessage("", tool_calls=[SUM])), ["Done."]
    ),
    "jump to no tools": Case(lambda _: jumping(lc.before_model, "tools", "Go."), ["Done."]),
    "jump to the model": Case(lambda _: jumping(lc.after_model, "model", "Bad.", HumanMessage("No.")), ["Bad.", "Ok."]),
    "jump back in": Case(lambda _: jumping(lc.after_agent, "model", "Bad.", HumanMessage("No.")), ["Bad.", "Ok."]),
    "combined": Case(
        lambda _: [
            lc.TodoListMiddleware(),
            FilesystemMiddleware(),
            summarising(),
            lc.PIIMiddleware("email", apply_to_tool_results=True),
            lc.ModelRetryMiddleware(**QUICKLY),
            lc.ToolRetryMiddleware(**QUICKLY),
            lc.HumanInTheLoopMiddleware({"add": True}),
            lc.ModelCallLimitMiddleware(thread_limit=20),
            Logger(),
        ],
        [[TODOS, WRITE], ConnectionError("busy"), [ANN, SUM], call("fail", "c9"), "Done.", READ, "Done."],
        ["I am cy@example.com.", "More."],
        {"decisions": [{"type": "approve"}]},
    ),
}
FIELDS = ("todos", "files", "log", "model_route", "tool_search_loaded", "thread_model_call_count")


def brief(messages):
    """Results of one turn are compared in any order, since the agent sends them in the order of the calls."""
    seen = []
    for message in messages:
        calls = [(each["name"], each["args"], each["id"]) for each in getattr(message, "tool_calls", ())]
        if message.type != "tool":
            seen.append((message.type, message.content, calls, {}))
        else:
            seen[-1][3][message.tool_call_id] = (message.content, message.status)
    return seen


def observe(case, root, drive, build):
    model, pauses, config = ScriptedModel(case.script), [], {"configurable": {"thread_id": "t"}}
    graph = build(model, case.middleware(root))
    try:
        for given in case.inputs:
            output = drive(graph).invoke({"messages": given if isinstance(given, list) else [given]}, config)
            while waiting := output.get("__interrupt__"):
                pauses.append(waiting[0].value)
                output = drive(graph).invoke(Command(resume=case.answer), config)
    except Exception as error:
        return {"raised": type(error), "saying": str(error)}
    values = graph.get_state(config).values
    fields = json.dumps({name: values.get(name) or None for name in FIELDS}, default=str, sort_keys=True)
    return {
        # A history that ends with a reply gets one more message, which some providers need.
        "prompts": [brief(m for m in prompt if m.content != "Continue.") for prompt in model.prompts],
        "offered": list(map(sorted, model.offered)),
        "pauses": pauses,
        "messages": brief(values["messages"]),
        "fields": re.sub(r"\d{4}-\d\d-\d\dT[\d:.+]+", "", fields),
    }


def theirs(model, middleware):
    return create_agent(model, TOOLS, system_prompt="Be kind.", middleware=middleware, checkpointer=InMemorySaver())


def ours(model, middleware):
    return Agent(Engine(model, tools=TOOLS, system="Be kind."), plugins=middleware, checkpointer=InMemorySaver()).graph


@pytest.mark.parametrize("name", CASES)
def test_middleware_behaves_as_in_create_agent(name, drive, tmp_path):
    (tmp_path / "a.txt").write_text("a needle")
    expected = observe(CASES[name], tmp_path, drive, theirs)
    assert ("raised" in expected) == any(word in name for word in ("raises", "blocks", "refusal")), expected
    assert observe(CASES[name], tmp_path, drive, ours) == expected


@pytest.mark.parametrize(
    "middleware", [lc.ProviderToolSearchMiddleware(searchable_tools=["add"]), AnthropicPromptCachingMiddleware()]
)
def test_middleware_for_a_provider_sends_the_request_that_create_agent_does(middleware):
    with MockProvider("Done.", "Done.") as provider:
        for build in (theirs, ours):
            build(provider.anthropic(), [middleware]).invoke(
                {"messages": ["Go."]}, {"configurable": {"thread_id": "t"}}
            )
    for request in provider.requests:  # The portable form may differ from LangChain's.
        request["tools"] = [{**each, "input_schema": None} for each in request["tools"]]
    assert provider.requests[1] == provider.requests[0]


def test_every_built_in_middleware_has_a_case(tmp_path):
    tested = {type(each) for case in CASES.values() for each in case.middleware(tmp_path)}
    built_in = {kind for kind in vars(lc).values() if isinstance(kind, type) and issubclass(kind, lc.AgentMiddleware)}
    assert built_in - tested == {lc.AgentMiddleware, lc.ProviderToolSearchMiddleware}
