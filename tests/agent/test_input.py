import pytest
from langchain_core.messages import AIMessage, HumanMessage
from pydantic import BaseModel

from schemakit import Agent, Engine, LLMState, SchemaComposer, SchemaError, StoredStateError, UpdateError
from schemakit.testing import ScriptedModel, call
from tests.agent.support import briefs, scripted, texts


class Question(LLMState):
    question: str
    depth: int = 1


class Asked(BaseModel):
    question: str
    depth: int = 1


class Nothing(BaseModel):
    pass


@pytest.mark.parametrize(
    "given",
    [
        "hi",
        HumanMessage("hi"),
        [HumanMessage("hi")],
        [("user", "hi")],
        {"messages": "hi"},
        {"messages": [{"role": "user", "content": "hi"}]},
        LLMState(messages=[HumanMessage("hi")]),
    ],
)
def test_every_form_of_input_reaches_the_model(drive, given):
    result = drive(scripted(briefs)).run(given)
    assert [(type(m), m.text) for m in result.state.messages] == [(HumanMessage, "hi"), (AIMessage, "hi")]


def test_a_string_is_a_message_with_an_empty_input_schema_too():
    assert Agent(Engine(ScriptedModel(briefs), input_schema=Nothing)).run("hi").output == "hi"


def test_a_string_fills_the_one_required_text_field_only_while_it_is_unset():
    agent = Agent(Engine(ScriptedModel(briefs), input_schema=Asked))
    assert agent.run("why?", thread="t").state.question == "why?"
    second = agent.run("and?", thread="t")
    assert (second.state.question, second.output) == ("why?", "why?+and?")


def test_a_string_is_not_guessed_into_one_of_two_fields_or_into_a_number():
    class Two(Question):
        tone: str

    class Count(LLMState):
        count: int

    with pytest.raises(UpdateError, match="'question', 'tone'"):
        scripted([], state=Two).run("hi")
    with pytest.raises(UpdateError, match="'count'"):
        scripted([], state=Count).run("3")


def test_a_model_as_input_writes_only_the_fields_that_were_set():
    agent = scripted(briefs, state=Question)
    agent.run({"question": "a", "depth": 3}, thread="t")
    state = agent.run(Asked(question="b"), thread="t").state
    assert (state.question, state.depth) == ("b", 3)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"depth": 2}, "question"),
        ({"question": "a", "dept": 2}, "'dept'.*'depth'"),
        ({"question": "a", "depth": "deep"}, "depth"),
        ({"question": "a", "usage": {}}, "usage"),
        (42, "int"),
        (None, "needs an input"),
    ],
)
def test_bad_input_is_refused_by_name_and_nothing_is_stored(drive, tmp_path, given, named):
    agent = drive(scripted([], state=Question, checkpointer=tmp_path / "t.db"))
    with pytest.raises(UpdateError, match=named):
        agent.run(given, thread="t")
    assert agent.history("t") == []
    with pytest.raises(StoredStateError, match="no thread 't'"):
        agent.get_state("t")


def test_braces_in_the_users_text_stay_text(run):
    agent = scripted(["ok"], state=Question, system="Answer {question}")
    run(agent, "{depth} {0} }{")
    assert texts(agent.engine.model.prompts[0]) == ["Answer {depth} {0} }{", "{depth} {0} }{"]


def test_one_state_class_serves_agents_with_different_outputs():
    fields = set(Question.model_fields)
    typed, prose = scripted([Asked(question="x")], output_schema=Asked, state=Question), scripted(["y"], state=Question)
    first, second = typed.run("a"), prose.run("b")
    assert (first.output, second.output) == (Asked(question="x"), "y")
    assert isinstance(first.state, Question) and set(Question.model_fields) == fields


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"max_steps": 0}, "max_steps"),
        ({"name": "two words"}, "two words"),
        ({"state": Question(question="a")}, "state= takes a class"),
        ({"subagents": scripted([])}, "list of agents"),
        ({"subagents": [print]}, "not an agent"),
        ({"plugins": object()}, "list of plugins"),
        ({"engines": Engine(name="fast")}, "list of Engine"),
        ({"system": "{topic}"}, "topic"),
    ],
)
def test_a_wrong_option_is_refused_when_the_agent_is_built(options, named):
    with pytest.raises(SchemaError, match=named):
        scripted([], **options)


def test_a_state_composed_for_one_agent_takes_anothers_output_and_children():
    first = scripted([], output_schema=Asked, subagents=[scripted([], name="a")], state=Question)
    child = scripted(["b spoke"], name="b")
    result = scripted([call("b", task="x"), "prose"], subagents=[child], state=first.schema).run("go")
    assert (result.output, result.state.agent_outputs) == ("prose", {"b": "b spoke"})


def test_an_agent_fills_the_output_field_that_its_engine_gave_the_state():
    engine = Engine(ScriptedModel([Asked(question="x")]), name="asker", output_schema=Asked)
    state = Agent(engine, state=SchemaComposer("S").add_fields_from_engine(engine).build()).run("go").state
    assert state.asker_output == state.final_output == Asked(question="x")
