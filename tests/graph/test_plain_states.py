"""TypedDicts, dataclasses and plain models get the checks that they promise, and LangGraph's habits."""

import copy
import dataclasses
import enum
import logging
import operator
import pickle
import threading
import uuid
import warnings
from typing import Annotated

import pytest
from langchain_core.messages import HumanMessage
from langgraph import graph as langgraph
from langgraph.channels import DeltaChannel, Topic, UntrackedValue
from langgraph.channels.transcript import TranscriptChannel
from langgraph.constants import START
from langgraph.errors import InvalidUpdateError, UnknownInterruptError
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, computed_field, model_validator
from typing_extensions import TypedDict

from schemakit import Live, SchemaError, SchemaWarning, StateGraph, StateSchema, UpdateError
from tests.graph.support import THREAD, chain, fan, nothing, saved, writes

Qty = Annotated[int, Field(ge=0)]


class AsDict(TypedDict, total=False):
    qty: Qty
    label: str


@dataclasses.dataclass
class AsDataclass:
    qty: Qty = 0
    label: str = ""


class AsModel(BaseModel):
    qty: Qty = 0
    label: str = ""


class AsSchema(StateSchema):
    qty: Qty = 0
    label: str = ""


class Transcribed(TypedDict):
    messages: Annotated[list, TranscriptChannel]


lenient = pytest.mark.parametrize("state", [AsDict, AsDataclass])
plain = pytest.mark.parametrize("state", [AsDict, AsDataclass, AsModel])


@plain
def test_a_node_gets_its_class_and_only_what_was_written_is_returned(state):
    seen = []
    assert chain(state, a=seen.append).compile().invoke({"qty": 1}) == {"qty": 1}
    assert seen == [state(qty=1)]


@lenient
def test_a_value_that_misses_a_hint_is_kept_with_a_warning(state, checkpointer):
    graph = chain(state, a=writes(label=["3"])).compile(checkpointer)
    with pytest.warns(SchemaWarning, match="node 'a'.*label"):
        assert graph.invoke({}, THREAD) == graph.get_state(THREAD).values == {"label": ["3"]}


@lenient
@pytest.mark.parametrize("update", [{"label": 3}, {"colour": "red"}])
def test_a_warning_that_is_an_error_is_a_refusal(state, update):
    graph = saved(chain(state, a=writes(qty=2, **update)))
    with warnings.catch_warnings(action="error", category=SchemaWarning), pytest.raises(SchemaWarning):
        graph.invoke({"qty": 1}, THREAD)
    assert graph.get_state(THREAD).values == {"qty": 1}


@plain
@pytest.mark.parametrize(("update", "problem"), [({"qty": -1}, "qty: Input should"), ({"lable": ""}, "mean 'label'")])
def test_a_broken_constraint_or_a_slip_is_refused_and_logged(state, update, problem, caplog):
    with caplog.at_level(logging.WARNING, "schemakit"), pytest.raises(InvalidUpdateError, match=problem):
        chain(state, a=writes(**update)).compile().invoke({})
    assert [problem in record.getMessage() for record in caplog.records] == [True]


@plain
def test_another_unknown_key_is_dropped_with_a_warning(state):
    with pytest.warns(SchemaWarning, match="'colour'"):
        assert chain(state, a=writes(colour="red", qty=1)).compile().invoke({}) == {"qty": 1}


def test_a_model_that_forbids_unknown_keys_refuses_them():
    class Closed(AsModel):
        model_config = ConfigDict(extra="forbid")

    with pytest.raises(UpdateError, match="'colour'"):
        chain(Closed, a=writes(colour="red")).compile().invoke({})


def test_a_models_refusal_is_pydantics_error_without_the_value():
    with pytest.raises(ValidationError, match="the input wrote an invalid value to label") as raised:
        chain(AsModel, a=nothing).compile().invoke({"label": ["hunter2"]})
    assert [(each["type"], each["loc"]) for each in raised.value.errors()] == [("string_type", ("label",))]
    assert "hunter2" not in raised.value.json() + repr(raised.value)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)


def test_a_models_validator_holds_across_a_steps_writes():
    class Ruled(AsModel):
        @model_validator(mode="after")
        def exclusive(self):
            assert not (self.qty and self.label), "only one of them"
            return self

    with pytest.raises(UpdateError, match="only one of them"):
        fan(Ruled, a=writes(qty=1), b=writes(label="x")).compile().invoke({})


@plain
def test_a_thread_opens_under_a_stricter_class(state, checkpointer):
    chain(state, a=writes(qty=2)).compile(checkpointer).invoke({}, THREAD)
    assert chain(AsSchema, a=nothing).compile(checkpointer).invoke({}, THREAD) == {"qty": 2, "label": ""}


@pytest.mark.parametrize(
    ("state", "input", "update"), [(dict, {"a": 1}, {"b": 2}), (Annotated[list, operator.add], [1], [2])]
)
def test_a_state_without_fields_runs_as_on_langgraph(state, input, update, checkpointer):
    expected = chain(state, kind=langgraph.StateGraph, a=lambda _: update).compile().invoke(input)
    graph = chain(state, a=lambda _: update).compile(checkpointer)
    assert graph.invoke(input, THREAD) == graph.get_state(THREAD).values == expected


def test_langgraphs_channels_survive_a_reload(checkpointer):
    class Channelled(TypedDict):
        events: Annotated[list[str], Topic(str, accumulate=True)]
        total: Annotated[list[int], DeltaChannel(lambda old, writes: old + [n for each in writes for n in each])]

    for turn in (1, 2):
        graph = chain(Channelled, a=writes(events="a", total=[turn])).compile(checkpointer)
        result = graph.invoke({}, THREAD)
    assert result == graph.get_state(THREAD).values == {"events": ["a", "a"], "total": [1, 2]}


def test_a_send_carries_an_untracked_value_and_stores_none():
    class Holding(TypedDict):
        lock: Annotated[object, UntrackedValue]
        same: bool

    lock = threading.Lock()
    builder = chain(Holding, a=writes(lock=lock)).add_node("b", lambda state: {"same": state["lock"] is lock})
    graph = saved(builder.add_conditional_edges("a", lambda state: Send("b", state)))
    graph.invoke({}, THREAD)
    assert graph.get_state(THREAD).values == {"same": True}


def test_a_live_key_is_given_and_never_stored():
    class Keyed(TypedDict):
        token: Annotated[str, Live]
        size: int

    graph = saved(chain(Keyed, a=lambda state: {"size": len(state["token"])}))
    assert graph.invoke({"token": "hunter2"}, THREAD) == {"size": 7}
    assert b"hunter2" not in repr(graph.checkpointer.blobs).encode()


def test_a_message_gets_an_id():
    graph = chain(langgraph.MessagesState, a=writes(messages="hello")).compile()
    first, second = graph.invoke({"messages": [HumanMessage("hi", id="1")]})["messages"]
    assert (first.id, second.content, len(second.id)) == ("1", "hello", 36)


@pytest.mark.parametrize(
    "written", ["hi", ("user", "hi"), [{"role": "user", "content": "hi"}], HumanMessage("hi", id=None)]
)
@pytest.mark.parametrize("state", [langgraph.MessagesState, Transcribed])
def test_messages_have_the_ids_and_stream_in_the_form_that_langgraph_gives_them(state, written):
    def observed(kind):
        graph = saved(chain(state, kind=kind, a=lambda _: {"messages": copy.deepcopy(written)}))
        config = {"configurable": {"thread_id": "t", "run_id": str(uuid.UUID(int=7))}}
        (update,) = graph.stream({"messages": copy.deepcopy(written)}, config)
        first, second = graph.get_state(THREAD).values["messages"]
        return first.id, repr(update).replace(second.id, "")

    assert observed(StateGraph) == observed(langgraph.StateGraph)


@pytest.mark.parametrize("base", [TypedDict, StateSchema])
def test_a_message_in_a_delta_channel_keeps_one_id(base):
    class Chat(base):
        messages: Annotated[list, DeltaChannel(lambda old, writes: old + [each for new in writes for each in new])]

    graph = saved(chain(Chat, a=nothing))
    (message,) = graph.invoke({"messages": [{"role": "user", "content": "hi"}]}, THREAD)["messages"]
    assert len(message.id) == 36 and graph.get_state(THREAD).values["messages"] == [message]


def test_a_router_without_a_schema_sees_the_unknown_keys_that_its_node_wrote():
    builder = chain(AsDict, a=writes(following="b")).add_node("b", writes(qty=2))
    with pytest.warns(SchemaWarning, match="'following'"):
        assert builder.add_conditional_edges("a", lambda state: state["following"]).compile().invoke({}) == {"qty": 2}


def test_a_subgraphs_update_is_one_dict_whatever_its_reducer():
    class Joining(TypedDict):
        text: Annotated[str, lambda old, new: old + new]

    child = chain(Joining, a=writes(text="a"), b=writes(text="b")).compile()
    assert list(chain(Joining, child=child).compile().stream({"text": "-"})) == [{"child": {"text": "-ab"}}]


def test_a_strict_resume_is_refused_with_langgraphs_error():
    graph = saved(chain(AsDict, a=lambda _: {"label": interrupt("?")}))
    config = {"configurable": {"thread_id": "t", "__pregel_strict_resume": True}}
    graph.invoke({}, config)
    with pytest.raises(UnknownInterruptError):
        graph.invoke(Command(resume={"0" * 32: "lost"}), config)
    assert graph.invoke(Command(resume="yes"), config) == {"label": "yes"}


def test_an_enum_names_a_node():
    name = enum.Enum("Name", {"A": "a"}, type=str).A
    assert StateGraph(AsDict).add_node(name, writes(qty=1)).add_edge(START, name).compile().invoke({}) == {"qty": 1}


class Computed(AsSchema):
    _cache: int = PrivateAttr(0)

    @computed_field
    def double(self) -> int:
        return 2 * self.qty


@pytest.mark.parametrize("read", [lambda state: {**state}, Computed.model_dump])
def test_what_was_read_can_be_written_back(read):
    graph = saved(chain(Computed, a=lambda state: read(state) | {"qty": state.qty + 1}))
    graph.update_state(THREAD, graph.invoke(graph.invoke({}, THREAD), THREAD))
    assert graph.get_state(THREAD).values == {"qty": 2, "label": ""}


def test_a_private_attribute_is_never_silently_reset():
    with pytest.raises(UpdateError, match="_cache"):
        chain(Computed, a=lambda state: setattr(state, "_cache", 1)).compile().invoke({})


def test_a_dataclass_decorator_on_a_state_schema_is_refused():
    class Left(StateSchema):
        qty: int = 0

    with pytest.raises(SchemaError, match="remove its @dataclass"):
        StateGraph(dataclasses.dataclass(Left))
