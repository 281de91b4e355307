import dataclasses
import operator
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired

import pydantic
import pytest
import typing_extensions
from langchain_core.messages import BaseMessage
from langgraph.graph import MessagesState as LangGraphMessages
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from schemakit import Engine, LLMState, Private, SchemaComposer, SchemaError, StateSchema, UpdateError
from schemakit.testing import ScriptedModel
from tests.schema.threads import Thread

STANDARD = {"messages", "engines", "tools", "tool_instances", "tool_routes", "tool_metadata"}


def composed(*sources, **options):
    composer = SchemaComposer("Composed", **options)
    for source in sources:
        composer.add_fields_from_model(source)
    return composer.build()


class Ticket(BaseModel):
    user_id: str = Field("nobody", alias="userId", description="Who asks.", max_length=6)
    score: Annotated[int, operator.add, Field(ge=0)] = 10
    note: Annotated[str, Private] = Field("", repr=False)

    @field_validator("user_id")
    @classmethod
    def prefixed(cls, user_id):
        return "user-" + user_id


@pytest.mark.parametrize("options", [{}, {"base": StateSchema}, {"base": LLMState}, {"base": Ticket}])
def test_every_built_schema_has_the_standard_fields_whatever_its_base(options):
    state = composed(**options)
    assert set(state.model_fields) >= STANDARD
    assert issubclass(state, options.get("base", StateSchema))
    assert [m.content for m in Thread(state).write({"messages": "b"}, input={"messages": "a"})["messages"]] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("state", [composed(Ticket), composed(Ticket, Ticket), composed(Ticket, base=Ticket)])
def test_a_models_constraints_aliases_validators_and_reducers_are_kept(state):
    thread = Thread(state)
    assert thread.write({"score": -3}, input={"userId": "abc"}) == {"messages": [], "user_id": "user-abc", "score": 7}
    for update in ({"score": -8}, {"user_id": "too long"}):
        with pytest.raises(UpdateError):
            thread.write(update)
    assert state.model_fields["user_id"].description == "Who asks."
    assert state.field_specs()["user_id"].sources == ("Ticket",)
    assert "note" not in repr(state())


@pytest.mark.parametrize("module", [typing, typing_extensions])
def test_a_typed_dict_gives_required_optional_and_reducer_fields(module):
    class Step(module.TypedDict, total=False):
        n: int

    class Job(module.TypedDict):
        steps: Annotated[list[Step], operator.add]
        name: Annotated[str, Field(min_length=1, description="Its name.", alias="jobName")]
        log: Annotated[list[str], operator.add]
        tries: NotRequired[Annotated[int, Field(ge=0)]]
        owner: "NotRequired[str]"

    state = composed(Job)
    result = Thread(state).write({"log": ["b"], "steps": [{"n": "1"}, {}]}, input={"jobName": "j", "log": ["a"]})
    assert result.pop("steps") == [{"n": 1}, {}]
    assert result == {"messages": [], "name": "j", "log": ["a", "b"], "tries": None, "owner": None}
    assert state.model_fields["name"].description == "Its name."
    for bad in ({}, {"name": ""}, {"name": "j", "tries": -1}):
        with pytest.raises(ValidationError):
            state(**bad)


@pytest.mark.parametrize("dataclass", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
def test_a_dataclass_gives_its_defaults_and_its_post_init(dataclass):
    @dataclass
    class Span:
        start: int
        end: Annotated[int, Field(le=9)] = 5
        marks: Annotated[list[int], operator.add] = dataclasses.field(default_factory=list)
        length: int = dataclasses.field(init=False, default=0)

        def __post_init__(self):
            if self.end < self.start:
                raise ValueError("it ends before it starts")
            self.length = self.end - self.start

    thread = Thread(composed(Span))
    result = thread.write({"marks": [1]}, input={"start": 2})
    assert result == {"messages": [], "start": 2, "end": 5, "marks": [1], "length": 3}
    for update, message in (({"end": 1}, "ends before"), ({"end": 10}, "less than or equal to 9")):
        with pytest.raises(UpdateError, match=message):
            thread.write(update)


def test_a_sources_fields_keep_their_order_for_validators_that_read_earlier_ones():
    class Span(BaseModel):
        start: int
        end: int = Field(default_factory=lambda data: data["start"] + 1)

        @field_validator("end")
        @classmethod
        def later(cls, end, info):
            assert end > info.data["start"]
            return end

    state = composed(Span)
    assert (state(start=1).end, state(start=1, end=5).end) == (2, 5)
    assert Thread(state).write({"end": 9, "start": 8}, input={"start": 1})["end"] == 9


def test_a_sources_model_validators_are_kept():
    class Name(BaseModel):
        first: str
        full: str

        @model_validator(mode="before")
        @classmethod
        def fill(cls, data):
            return {"first": data["first"], "full": data.get("full", data["first"])}

        @model_validator(mode="after")
        def consistent(self):
            assert self.begins_well(), "the names differ"
            return self

        def begins_well(self):
            return self.full.startswith(self.first)

    state = composed(Name, Ticket)
    assert (state(first="A", score=1).full, state(first="A", score=1).score) == ("A", 1)
    with pytest.raises(UpdateError, match="the names differ"):
        Thread(state).write({"first": "B"}, input={"first": "A", "full": "A Z"})


def test_a_sources_config_applies_to_its_own_fields_only():
    class Tidy(BaseModel):
        model_config = ConfigDict(str_strip_whitespace=True, strict=True, alias_generator=str.upper)
        title: str
        tags: list[str] | None = None
        n: int = 0

    state = SchemaComposer("C").add_fields_from_model(Tidy).add_field("raw", str).build()
    made = state(TITLE=" a ", TAGS=[" b "], raw=" c ")
    assert (made.title, made.tags, made.raw) == ("a", ["b"], " c ")
    with pytest.raises(ValidationError):
        state(title="a", raw="", n="1")


def test_an_engine_gives_its_input_fields_a_typed_output_and_itself():
    class Verdict(BaseModel):
        ok: bool

    main = Engine(ScriptedModel([]), input_schema=Ticket, output_schema=Verdict)
    judge = Engine(ScriptedModel([]), name="judge", output_schema=Verdict)
    state = SchemaComposer("C").add_fields_from_engine(judge).add_fields_from_engine(main).build()
    assert state.field_specs()["user_id"].sources == ("engine 'main'",)
    assert [state.model_fields[name].annotation for name in ("final_output", "judge_output")] == [Verdict | None] * 2
    assert state().engines == {"main": main, "judge": judge}
    assert set(state.input_model().model_fields) == {"messages", "user_id", "score"}


def test_add_field_takes_a_default_a_reducer_and_a_description():
    state = (
        SchemaComposer("C")
        .add_field("log", list[str], default_factory=lambda: ["a"], reducer=operator.add, description="So far.")
        .add_field("topic", str)
        .add_field("best", int | None, default=None)
        .build()
    )
    result = Thread(state).write({"log": ["b"]}, input={"topic": "t"})
    assert result == {"messages": [], "log": ["a", "b"], "topic": "t", "best": None}
    assert state.model_fields["log"].description == "So far."


@pytest.mark.parametrize("annotation", [list, list[Any], list[BaseMessage], Sequence[BaseMessage]])
def test_a_source_may_declare_messages_too(annotation):
    state = composed(pydantic.create_model("Chat", messages=(annotation, ...)), LangGraphMessages)
    assert len(Thread(state).write({"messages": "b"}, input={"messages": "a"})["messages"]) == 2


def test_a_composed_state_can_be_subclassed_and_composed_again():
    class More(composed(Ticket)):
        kind: Literal["a"] = "a"
        path: Annotated[str, AfterValidator(str.upper)] = ""

    state = composed(More, Ticket)
    result = Thread(state).write({"path": "p", "user_id": "a", "score": 1})
    assert result == {"messages": [], "user_id": "user-a", "score": 11, "kind": "a", "path": "P"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda c: c.add_field("tools", list[str]), "belongs to the runtime"),
        (lambda c: c.add_field("not valid", int), "cannot name a field"),
        (lambda c: c.add_field("x", int, default=1, default_factory=int), "both a default"),
        (lambda c: c.add_field("x", int, reducer="add"), "must be a function"),
        (lambda c: c.add_fields_from_model(int), "has no fields"),
        (lambda c: c.add_fields_from_model(Ticket()), "has no fields"),
        (lambda c: c.add_fields_from_engine(Ticket), "Engine"),
    ],
)
def test_a_mistake_is_a_schema_error(build, message):
    with pytest.raises(SchemaError, match=message):
        build(SchemaComposer("C")).build()


@pytest.mark.parametrize(("options", "expected"), [({}, 3), ({"description": "A count."}, 3), ({"default": 5}, 5)])
def test_add_field_keeps_a_default_from_the_annotation_unless_it_is_given_one(options, expected):
    assert SchemaComposer("S").add_field("n", Annotated[int, Field(default=3)], **options).build()().n == expected
