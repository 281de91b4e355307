"""OpenInference records the same spans for an agent as for `create_agent`."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from openinference.instrumentation.langchain import LangChainInstrumentor, get_current_span
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import Field, SecretStr

from schemakit import Agent, Engine, LLMState
from schemakit.testing import ScriptedModel, call

THREAD = {"configurable": {"thread_id": "t"}}


@pytest.fixture
def exporter():
    exporter, provider, instrumentor = InMemorySpanExporter(), TracerProvider(), LangChainInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    yield exporter
    instrumentor.uninstrument()


def where(a: int) -> str:
    """Name the current span."""
    return get_current_span().name


def confirm(a: int) -> str:
    """Ask the user."""
    return interrupt("Sure?")


def taken(exporter):
    spans = exporter.get_finished_spans()
    exporter.clear()
    names = {span.context.span_id: span.name for span in spans}
    return [(s.name, s.parent and names[s.parent.span_id], s.status.status_code.name, about(s)) for s in spans]


def about(span):
    """The node `tools` is given the state here, and only its calls in `create_agent`."""
    wanted = ("openinference.span.kind", "session.id")
    if span.parent and span.name != "tools":
        wanted += ("tool.", "llm.token_count.", "llm.input_messages.")
    return {k: v for k, v in span.attributes.items() if k.startswith(wanted) and not k.endswith(("call.id", "call_id"))}


@pytest.mark.parametrize(("tool", "count"), [(where, 7), (confirm, 5)])
def test_spans_have_the_same_names_parents_prompts_and_counts(exporter, drive, tool, count):
    script = [call(tool.__name__, a=1), "Done."]
    control = create_agent(ScriptedModel(script), [tool], name="desk", checkpointer=InMemorySaver())
    drive(control).invoke({"messages": "Go."}, THREAD)
    expected = taken(exporter)
    assert len(expected) == count

    agent = Agent(Engine(ScriptedModel(script), tools=[tool]), name="desk")
    drive(agent).run("Go.", thread="t")
    assert taken(exporter) == expected


def test_a_nodes_span_leaves_out_a_field_that_dumps_exclude(exporter, drive):
    class Account(LLMState):
        plan: str = "gold"
        notes: str = Field("difficult", exclude=True)

    drive(Agent(Engine(ScriptedModel(["Hi."])), state=Account)).run("Go.")
    (span,) = [span for span in exporter.get_finished_spans() if span.name == "model"]
    assert span.attributes["llm.input_messages.0.message.content"] == "Go."
    assert "gold" in span.attributes["input.value"] and "difficult" not in span.attributes["input.value"]


def test_no_span_holds_a_secret(exporter, drive):
    class Account(LLMState):
        token: SecretStr

    def log_in(state: Account) -> str:
        """Log in."""
        raise PermissionError(f"{state.token.get_secret_value()} has expired")

    agent = Agent(Engine(ScriptedModel([call("log_in"), "Sorry."]), tools=[log_in]), state=Account)
    drive(agent).run({"messages": "Go.", "token": "hunter2-hunter2"})
    exported = "".join(span.to_json() for span in exporter.get_finished_spans())
    assert "has expired" in exported and "hunter2" not in exported
