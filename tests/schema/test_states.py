import copy
import operator
import pickle
import warnings
from typing import Annotated, Any, Generic, TypeVar

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
    field_validator,
    validator,
)

from schemakit import (
    Live,
    LLMState,
    MessagesState,
    MultiAgentState,
    Private,
    ReactAgentState,
    SchemaError,
    Shared,
    StateSchema,
    ToolState,
    UpdateError,
)
from schemakit.reducers import add, append
from tests.schema.threads import Thread, state_of

T = TypeVar("T")


class Notes(StateSchema):
    notes: Annotated[list[str], append] = []


class Money(StateSchema):
    budget: Annotated[int, operator.add] = 100


class Box(StateSchema, Generic[T]):
    items: Annotated[list[T], append] = []
    best: T | None = None


class Point(BaseModel):
    x: int


def test_each_prebuilt_state_adds_its_fields_to_its_base():
    def added(state):
        return set(state.model_fields) - set(state.__base__.model_fields)

    assert added(MessagesState) == {"messages"}
    assert added(ToolState) == {"tools", "tool_instances", "tool_routes", "tool_metadata"}
    assert added(LLMState) == {"usage"}
    assert added(ReactAgentState) == {"step_count", "stop_reason", "final_output"}
    assert added(MultiAgentState) == {"agents", "agent_states", "agent_outputs", "agent_errors"}


def test_a_state_reads_by_attribute_item_and_get():
    state = Money()
    assert (state.budget, state["budget"], state.get("budget"), state.get("other", 1)) == (100, 100, 100, 1)
    with pytest.raises(KeyError, match="Did you mean 'budget'"):
        state["budgt"]


def test_message_helpers_find_the_last_reply_and_its_unanswered_calls():
    calls = [{"name": "f", "args": {}, "id": id, "type": "tool_call"} for id in "ab"]
    reply, result = AIMessage("", tool_calls=calls), ToolMessage("ok", tool_call_id="a")
    state = MessagesState(messages=[HumanMessage("hi"), reply, result])
    assert (state.last_message, state.last_ai_message, state.last_tool_results) == (result, reply, [result])
    assert state.pending_tool_calls == calls[1:]
    assert (MessagesState().last_ai_message, MessagesState().pending_tool_calls) == (None, [])


def test_a_state_with_several_bases_has_the_reducers_and_defaults_of_each():
    class Label(BaseModel):
        label: str = "none"

        @field_validator("label")
        @classmethod
        def loud(cls, label):
            return label.upper()

    class All(Notes, Money, Label, ReactAgentState, MultiAgentState):
        pass

    thread = Thread(All)
    thread.write({"notes": ["a"], "budget": -10})
    thread.write({"notes": ["b"], "label": "x"})
    values = thread.reload()
    assert (values["notes"], values["budget"], values["label"]) == (["a", "b"], 90, "X")


def test_a_subclass_may_add_a_validator_to_an_inherited_field():
    class Careful(Money):
        @field_validator("budget")
        @classmethod
        def covered(cls, budget):
            assert budget >= 0
            return budget

    with pytest.raises(UpdateError, match="budget"):
        Thread(Careful).write({"budget": -101})
    assert Thread(Money).write({"budget": -101})["budget"] == -1


def test_a_generic_state_validates_and_stores_its_arguments_type():
    class Points(Box[Point]):
        pass

    for state in (Box[Point], Points):
        thread = Thread(state)
        thread.write({"items": [{"x": 1}], "best": {"x": 2}})
        assert thread.reload() == {"items": [Point(x=1)], "best": Point(x=2)}
    with pytest.raises(UpdateError, match=r"items\[0\]"):
        Thread(Box[int]).write({"items": ["a"]})


def test_states_are_equal_by_value_and_survive_copying_and_pickling():
    state = Notes(notes=["a"])
    assert state == copy.copy(state) == copy.deepcopy(state) == pickle.loads(pickle.dumps(state)) != Notes()
    assert hash(Money()) == hash(Money())


def test_the_state_that_a_node_gets_can_be_serialised_by_pydantic():
    class Fresh(StateSchema):
        n: int = 1

    dumps = []
    Thread(Fresh).write(lambda state: dumps.append(TypeAdapter(Any).dump_python({"state": state})))
    assert dumps == [{"state": {"n": 1}}]


class Order(ReactAgentState):
    model_config = ConfigDict(str_strip_whitespace=True)

    user_id: str = Field(alias="userId", description="Who orders.", max_length=3)
    total: Annotated[int, add, Shared] = 0
    scratch: Annotated[str, Private] = ""
    token: Annotated[str, Live] = ""

    @field_validator("user_id")
    @classmethod
    def prefixed(cls, user_id):
        return "user-" + user_id


def test_the_projections_leave_out_private_live_and_owned_fields():
    assert set(Order.input_model().model_fields) == {"messages", "user_id", "total"}
    owned = {"usage", "step_count", "stop_reason", "final_output"}
    assert set(Order.output_model().model_fields) == {"messages", "user_id", "total", *owned}
    assert set(Order.output_model().model_json_schema(by_alias=False)["properties"]) >= owned


def test_the_input_model_validates_as_the_state_does():
    model = Order.input_model()
    assert model(userId=" abc ").user_id == Order(userId=" abc ").user_id == "user-abc"
    assert model.model_json_schema()["properties"]["userId"]["description"] == "Who orders."
    for bad in ({"userId": "abcd"}, {"userId": "a", "scratch": "x"}, {}):
        with pytest.raises(ValidationError):
            model(**bad)


def test_an_input_model_instance_is_not_validated_twice():
    assert Thread(Order).write(input=Order.input_model()(userId="a"))["user_id"] == "user-a"


@pytest.mark.parametrize("name", ["engines", "tools", "tool_routes", "usage", "step_count", "final_output"])
def test_a_field_named_like_one_of_the_runtime_is_refused(name):
    with pytest.raises(SchemaError, match=f"'{name}', which belongs to the runtime"):
        create_model("Mine", __base__=ReactAgentState, **{name: (int, 0)})


@pytest.mark.parametrize("base", [BaseModel, StateSchema])
@pytest.mark.parametrize("step", [1, -1])
def test_a_mixin_cannot_bring_a_field_of_the_runtime_either(base, step):
    mixin = create_model("Mixin", __base__=base, usage=(int, 0))
    with pytest.raises(SchemaError, match="'usage', which belongs to the runtime"):
        create_model("Mine", __base__=(mixin, LLMState)[::step])


def test_a_field_that_a_property_would_hide_is_refused():
    with warnings.catch_warnings(action="ignore"), pytest.raises(SchemaError, match="'last_message'"):
        create_model("Mine", __base__=MessagesState, last_message=(str, ""))


def test_a_validator_of_pydantic_1_is_refused_rather_than_skipped():
    with warnings.catch_warnings(action="ignore"), pytest.raises(SchemaError, match="@field_validator"):

        class Old(StateSchema):
            n: int = 0

            @validator("n")
            def positive(cls, n):
                return abs(n)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Annotated[int, Private, Shared], "cannot be Shared"),
        (Annotated[Point | Notes, Field(discriminator="kind")], r"cannot validate S\.x"),
        (Annotated[list[int], Live, append], "takes no reducer"),
        (Annotated[list[int], append, max], "two reducers"),
        (Annotated[list[int], lambda old: old], r"\(old, new\)"),
    ],
)
def test_a_declaration_that_contradicts_itself_is_refused(annotation, message):
    with pytest.raises(SchemaError, match=message):
        state_of(annotation)


def test_a_notebook_shows_a_class_and_an_instance_as_tables():
    assert "append" in Notes._repr_html_()
    assert "&lt;b&gt;" in Notes(notes=["<b>"])._repr_html_()


@pytest.mark.parametrize("model", [LLMState, LLMState.input_model()])
def test_a_state_and_its_input_model_read_every_spelling_of_a_message(model):
    made = model(messages=["a", ("ai", "b"), {"role": "system", "content": "c"}])
    assert [message.type for message in made.messages] == ["human", "ai", "system"]
    assert model.model_validate_json(made.model_dump_json()) == made


def test_two_fields_cannot_share_an_alias():
    with pytest.raises(SchemaError, match="both have the alias 'id'"):
        create_model("Mine", __base__=StateSchema, a=(int, Field(alias="id")), b=(int, Field(alias="id")))
