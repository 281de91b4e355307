import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from datetime import date, timedelta
from decimal import Decimal
from functools import reduce
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings, strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage, HumanMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages
from langgraph.types import Overwrite
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from schemakit import MessagesState, SchemaError, UpdateError
from schemakit.reducers import add, append, merge, union, upsert
from tests.schema.threads import Thread, after_writes, state_of


class Row(BaseModel):
    id: int
    text: str = ""


def upserted(old, new):
    return list(({row.id: row for row in old} | {row.id: row for row in new}).values())


small = st.integers(0, 4)
rows = st.lists(st.builds(Row, id=small, text=st.sampled_from("ab")), max_size=3)
CASES = [
    (list[int], [append, add, operator.add, operator.iadd], [9], st.lists(small), operator.add),
    (tuple[int, ...], [append, operator.add], (9,), st.lists(small).map(tuple), operator.add),
    (set[int], [union, operator.or_], {9}, st.sets(small), operator.or_),
    (frozenset[int], [union, operator.or_], frozenset(), st.frozensets(small), operator.or_),
    (dict[int, int], [merge, operator.or_], {0: 9}, st.dictionaries(small, small), operator.or_),
    (int, [add, operator.add], 100, st.integers(), operator.add),
    (str, [add, operator.add], "a", st.text(max_size=3), operator.add),
    (list[Row], [upsert("id"), upsert(lambda row: row.id)], [Row(id=0)], rows, upserted),
]


@pytest.mark.parametrize(("kind", "reducers", "default", "writes", "reference"), CASES, ids=[str(c[0]) for c in CASES])
@settings(max_examples=8)
@given(data=st.data())
def test_a_reducer_and_its_twins_agree_with_plain_python(kind, reducers, default, writes, reference, data):
    written = data.draw(st.lists(writes, min_size=2, max_size=3))
    expected = reduce(reference, written, default)
    for reducer in reducers:
        assert Thread(state_of(Annotated[kind, reducer], default)).write(*({"x": w} for w in written)) == {
            "x": expected
        }


@pytest.mark.parametrize(
    ("annotation", "default", "writes", "expected"),
    [
        (Annotated[deque[int], operator.add], deque([0], 2), [[1], [2]], deque([1, 2])),
        (Annotated[tuple[int, ...] | None, append], None, [[1], [2]], (1, 2)),
        (Annotated[frozenset[int] | None, union], None, [[1], [2]], frozenset({1, 2})),
        (Annotated[tuple[Row, ...], upsert("id")], (), [[{"id": 1}], [{"id": 1, "text": "b"}]], (Row(id=1, text="b"),)),
        (Annotated[OrderedDict[str, int], merge], OrderedDict(), [{"b": 1}, {"a": 2}], OrderedDict(b=1, a=2)),
        (Annotated[defaultdict[str, int], merge], defaultdict(int), [{"a": 1}], defaultdict(int, a=1)),
        (Annotated[Counter[str], merge], Counter(), [{"a": 2}, {"a": 1}], Counter(a=1)),
        (Annotated[Counter[str], operator.or_], Counter(), [{"a": 2}, {"a": 1}], Counter(a=2)),
        (Annotated[Counter[str], operator.add], Counter(), [{"a": 2}, {"a": 1}], Counter(a=3)),
        (Annotated[Decimal, add], Decimal(1), ["0.1", "0.2"], Decimal("1.3")),
        (Annotated[date, operator.add], date(2030, 1, 1), [timedelta(2)], date(2030, 1, 3)),
    ],
)
def test_a_reducer_keeps_the_type_of_its_field(annotation, default, writes, expected):
    value = after_writes(annotation, default, *writes)
    assert (value, type(value)) == (expected, type(expected))


def test_a_sequence_takes_lists_and_tuples():
    assert after_writes(Annotated[Sequence[int], append], [], [1], (2,), [3]) == [1, 2, 3]


def test_a_sum_that_leaves_the_type_is_refused():
    with pytest.raises(UpdateError, match="x"):
        after_writes(Annotated[Literal[0, 1], add], 0, 1, 1)


def test_an_overwrite_goes_past_the_reducer():
    assert after_writes(Annotated[list[int], append], [0], [1], Overwrite(["2"]), [3]) == [2, 3]


@pytest.mark.parametrize(
    "annotation", [Annotated[list, append], Annotated[list[Row], append], Annotated[list[Row], upsert("id")]]
)
def test_a_model_written_without_its_list_is_refused_and_not_taken_apart(annotation):
    with pytest.raises(UpdateError, match="a list of items, not one Row"):
        after_writes(annotation, [], Row(id=1))


def test_a_reducer_called_by_hand_changes_neither_argument_and_returns_an_ordinary_value():
    old, new = [Row(id=1)], [Row(id=1, text="b"), Row(id=2)]
    result = upsert("id")(old, new)
    assert (type(result), result, old) == (list, new, [Row(id=1)])
    for reducer, empty in ((append, []), (union, set()), (upsert("id"), [])):
        with pytest.raises(TypeError, match="list of items"):
            reducer(empty, "text")


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Annotated[set[int], append], "append reduces a sequence"),
        (Annotated[list[int], union], "union reduces a set"),
        (Annotated[str, merge], "merge reduces a mapping"),
        (Annotated[tuple[int, int], append], "changes its length"),
        (Annotated[list[Row], upsert("idd")], "Did you mean 'id'"),
    ],
)
def test_a_reducer_that_cannot_reduce_the_type_is_refused(annotation, message):
    with pytest.raises(SchemaError, match=message):
        state_of(annotation)


ids = st.sampled_from("abc")
kept = st.builds(HumanMessage, st.sampled_from("xy"), id=ids) | st.builds(AIMessageChunk, st.just("z"), id=ids)
edits = st.lists(kept | ids.map(RemoveMessage), max_size=4)
fresh_start = st.tuples(edits, st.lists(kept, unique_by=lambda message: message.id, max_size=2)).map(
    lambda parts: [*parts[0], RemoveMessage(id=REMOVE_ALL_MESSAGES), *parts[1]]
)


@settings(max_examples=40)
@given(st.lists(edits | fresh_start, min_size=1, max_size=4))
def test_add_messages_agrees_with_langgraph(writes):
    thread, expected = Thread(MessagesState), []
    for write in writes:
        try:
            expected = add_messages(expected, write)
        except ValueError:
            with pytest.raises(UpdateError, match="no message with id"):
                thread.write({"messages": write})
        else:
            assert thread.write({"messages": write})["messages"] == expected
    assert thread.reload()["messages"] == expected


@pytest.mark.parametrize("kind", [list, list[AnyMessage], list[BaseMessage], Sequence[BaseMessage]])
def test_add_messages_takes_every_spelling_and_leaves_the_callers_messages_alone(kind):
    mine = AIMessage("d").model_copy(update={"id": None})
    found = after_writes(Annotated[kind, add_messages], [], "a", [("ai", "b"), {"role": "user", "content": "c"}], mine)
    assert [(m.type, m.content) for m in found] == [("human", "a"), ("ai", "b"), ("human", "c"), ("ai", "d")]
    assert len({message.id for message in found} - {None}) == 4
    assert mine.id is None


def test_add_messages_holds_messages_to_the_declared_classes():
    class Cited(AIMessage):
        source: str

    annotation, cited = Annotated[list[HumanMessage | Cited], add_messages], Cited("a", source="b", id="1")
    assert after_writes(annotation, [], cited, HumanMessage("c", id="2"), RemoveMessage("2")) == [cited]
    with pytest.raises(UpdateError, match="x"):
        after_writes(annotation, [], AIMessage("a"))


def test_a_custom_reducer_may_change_the_old_value_in_place():
    def grouped(old, new):
        for key, item in new.items():
            old.setdefault(key, []).extend(item)
        return old

    thread = Thread(state_of(Annotated[dict[str, list[int]], grouped], {}))
    first = thread.write({"x": {"a": [1]}})
    assert thread.write({"x": {"a": [2]}}, {"x": {"a": [3]}}) == thread.reload() == {"x": {"a": [1, 2, 3]}}
    assert first == {"x": {"a": [1]}}


def test_a_custom_reducer_may_take_writes_of_another_type():
    def edit(old, new):
        return [] if new == "clear" else [*old, new]

    assert after_writes(Annotated[list[Row], edit], [], {"id": 1}, "clear", {"id": 2}, Row(id=3)) == [
        Row(id=2),
        Row(id=3),
    ]


@pytest.mark.parametrize("reducer", [lambda old, new: "many", lambda old, new: old / 0, operator.sub])
def test_a_custom_reducer_that_fails_or_returns_an_invalid_value_stores_nothing(reducer):
    thread = Thread(state_of(Annotated[int, reducer, Field(ge=0)], 1))
    with pytest.raises(UpdateError, match=r"'node0'.* x"):
        thread.write({"x": 2})
    assert thread.reload() == {"x": 1}


def test_a_default_of_another_type_is_converted_before_a_reducer_builds_on_it():
    assert after_writes(Annotated[list[int], append], (0,), [1]) == [0, 1]
    with pytest.raises(SchemaError, match=r"the default of S\.x"):
        after_writes(Annotated[list[int], append], ["many"], [1])


@pytest.mark.parametrize("reducer", [merge, operator.or_])
def test_some_keys_of_a_typed_dict_may_be_merged_into_it(reducer):
    annotation = Annotated[TypedDict("Size", {"width": int, "height": int}), reducer]
    assert after_writes(annotation, {"width": 1, "height": 1}, {"width": "2"}) == {"width": 2, "height": 1}


def test_add_messages_may_be_given_a_format():
    annotation = Annotated[list[AnyMessage], add_messages(format="langchain-openai")]
    assert [message.type for message in after_writes(annotation, [], "a", [("ai", "b")])] == ["human", "ai"]
