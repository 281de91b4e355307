import operator
from functools import cached_property
from typing import Annotated, Literal

import numpy
import pytest
from langgraph.types import Overwrite
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    create_model,
    field_validator,
    model_validator,
)
from typing_extensions import TypeAliasType

from schemakit import Live, SchemaComposer, StateSchema, UpdateError
from schemakit.reducers import add, append, merge, union
from schemakit.schema.lending.replica import Replica
from tests.graph.support import chain, counting_calls, writes
from tests.schema.threads import CONFIG, Thread, after_writes, state_of

Rooted = Annotated[str, AfterValidator(lambda path: "/r/" + path)]
Doubled = Annotated[int, AfterValidator(lambda n: n * 2)]


@pytest.mark.parametrize(
    ("annotation", "default", "writes", "expected"),
    [
        (Rooted, "", ["a", "b"], "/r/b"),
        (Annotated[str, StringConstraints(pattern="^[A-Z]$", to_lower=True)], "", ["A"], "a"),
        (Annotated[list[Rooted], append], [], [["a"], ["b"]], ["/r/a", "/r/b"]),
        (Annotated[list[Rooted], append], [], [Overwrite(["a"]), ["b"]], ["/r/a", "/r/b"]),
        (Annotated[set[Rooted], union], set(), [{"a"}, {"b"}], {"/r/a", "/r/b"}),
        (Annotated[dict[Rooted, Doubled], merge], {}, [{"a": 1}, {"b": 2}], {"/r/a": 2, "/r/b": 4}),
        (Annotated[list[Rooted], lambda old, new: new + old], [], [["a"], ["b"]], ["/r/b", "/r/a"]),
        (Annotated[list[Rooted], lambda old, new: [*old, new]], [], ["a", "b"], ["/r/a", "/r/b"]),
        (
            Annotated[list[TypeAliasType("Path", Rooted)], lambda old, new: [*old, new]],
            [],
            ["a", "b"],
            ["/r/a", "/r/b"],
        ),
        (Annotated[tuple[Doubled, ...], lambda old, new: (*old, new)[-2:]], (), [1, 2, 2], (4, 4)),
    ],
)
def test_a_validator_runs_once_on_what_is_written_and_its_result_is_stored(annotation, default, writes, expected):
    assert after_writes(annotation, default, *writes) == expected


def test_a_nested_models_validators_run_neither_on_later_writes_nor_on_load():
    seen = []

    class Item(BaseModel):
        n: int

        @model_validator(mode="after")
        def note(self):
            seen.append(self.n)
            return self

    assert len(after_writes(Annotated[list[Item], append], [], [{"n": 1}], [{"n": 2}], [{"n": 3}])) == 3
    assert seen == [1, 2, 3]


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[int, add, Field(ge=0)],
        Annotated[int | None, Field(ge=0), operator.add],
        Annotated[Annotated[int, Field(ge=0)] | None, add],
        Annotated[TypeAliasType("Amount", Annotated[int, Field(ge=0)]), add],
    ],
)
def test_constraints_hold_for_the_reduced_value_and_not_for_the_change(annotation):
    thread = Thread(state_of(annotation, 100))
    assert thread.write({"x": -60}) == {"x": 40}
    with pytest.raises(UpdateError, match="x: Input should be greater than or equal to 0"):
        thread.write({"x": -60})
    assert thread.reload() == {"x": 40}


def test_a_length_holds_for_the_reduced_list():
    annotation = Annotated[list[int], append, Field(min_length=2, max_length=3)]
    assert after_writes(annotation, Field(default_factory=list), [1, 2], [3]) == [1, 2, 3]
    with pytest.raises(UpdateError, match="at most 3"):
        after_writes(annotation, [], [1, 2], [3, 4])


def test_a_pattern_may_need_pythons_own_engine():
    class Named(StateSchema):
        model_config = ConfigDict(regex_engine="python-re")
        name: str = Field("a", pattern="^(?!admin)")

    assert Thread(Named).write({"name": "b"}) == {"name": "b"}


def test_a_validator_of_a_whole_reducer_field_sees_the_reduced_value_and_may_refuse():
    class Tags(StateSchema):
        tags: Annotated[list[str], append] = []

        @field_validator("tags")
        @classmethod
        def distinct(cls, tags):
            if len(set(tags)) < len(tags):
                raise ValueError("a tag is repeated")
            return tags

    thread = Thread(Tags)
    thread.write({"tags": ["a"]})
    with pytest.raises(UpdateError, match=r"tags: .*a tag is repeated"):
        thread.write({"tags": ["a"]})
    assert thread.reload() == {"tags": ["a"]}


@pytest.mark.parametrize("transform", [sorted, lambda items: items.sort() or items])
@pytest.mark.parametrize("write", [[1], Overwrite([2, 1])])
def test_a_validator_of_a_whole_reducer_field_may_not_transform(transform, write):
    with pytest.raises(UpdateError, match="may only refuse"):
        after_writes(Annotated[list[int], append, AfterValidator(transform)], [], [2], write)


def test_a_field_validator_reads_the_other_fields():
    class Span(StateSchema):
        start: int = 0
        end: int = 0

        @field_validator("end")
        @classmethod
        def not_before_start(cls, end, info):
            assert end >= info.data["start"]
            return end

    assert Thread(Span).write({"end": 3, "start": 2}) == {"start": 2, "end": 3}
    with pytest.raises(UpdateError, match="end"):
        Thread(Span).write({"end": 3, "start": 4})


def test_a_model_with_the_same_validator_but_looser_constraints_is_not_trusted():
    class Loose(BaseModel):
        x: Doubled

    with pytest.raises(UpdateError, match="less than 5"):
        Thread(state_of(Annotated[int, Field(lt=5), *Doubled.__metadata__], 0)).write(Loose(x=9))


def test_a_model_that_was_made_without_validation_is_refused():
    class Item(BaseModel):
        qty: int = Field(ge=0)

    for item in (Item.model_construct(qty=-1), Item(qty=1).model_copy(update={"qty": "many"})):
        with pytest.raises(UpdateError, match=r"x\[0\]\.qty"):
            after_writes(list[Item], [], [item])


def test_a_discriminated_union_reports_the_path_of_the_fault():
    class Cat(BaseModel):
        kind: Literal["cat"]
        lives: int

    class Dog(BaseModel):
        kind: Literal["dog"]

    with pytest.raises(UpdateError, match=r"x\.cat\.lives"):
        after_writes(Annotated[Cat | Dog, Field(discriminator="kind")] | None, None, {"kind": "cat", "lives": "?"})


def with_rule(mode, rule):
    class Person(StateSchema):
        name: str = ""
        size: int = Field(0, le=5)
        spent: Annotated[int, add] = 0
        limit: Annotated[int, Live] = 10
        check = model_validator(mode=mode)(rule if mode == "after" else classmethod(rule))

    return Thread(Person)


def within_limit(spent, limit):
    if spent > limit:
        raise ValueError("over the limit")


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("after", lambda self: within_limit(self.spent, self.limit) or self),
        ("after", lambda self, info: within_limit(self.spent, self.limit) or self),
        ("before", lambda cls, data: within_limit(data["spent"], data["limit"]) or data),
        ("wrap", lambda cls, data, handler: within_limit(data["spent"], data["limit"]) or handler(data)),
    ],
)
def test_a_model_validator_holds_for_each_write_and_for_their_combination(mode, rule):
    thread = with_rule(mode, rule)
    for amounts in ([11], [6, 6]):
        with pytest.raises(UpdateError, match="over the limit"):
            thread.write(*({"spent": n} for n in amounts))
    assert thread.write({"spent": 5}, {"spent": 5})["spent"] == 10


def tidied(name):
    return {"name": name.strip(), "size": len(name.strip())}


def set_in_place(self):
    for name, value in tidied(self.name).items():
        object.__setattr__(self, name, value)
    return self


@pytest.mark.parametrize(
    ("mode", "rule"),
    [
        ("before", lambda cls, data: data | tidied(data["name"])),
        ("wrap", lambda cls, data, handler: handler(data | tidied(data["name"]))),
        ("after", lambda self: self.model_copy(update=tidied(self.name))),
        ("after", set_in_place),
    ],
)
def test_what_a_model_validator_normalises_is_validated_and_stored(mode, rule):
    thread = with_rule(mode, rule)
    assert thread.write({"name": " ab "}) == thread.reload() == {"name": "ab", "size": 2, "spent": 0}
    assert thread.write({"name": " abc"}, {"spent": 1}) == thread.reload() == {"name": "abc", "size": 3, "spent": 1}
    with pytest.raises(UpdateError, match="size: Input should be less than or equal to 5"):
        thread.write({"name": "far too long"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: {"name": "/r/" + data["name"]}, "changes 'name' each time"),
        (lambda data: {"spent": 1}, "may not change a field that has a reducer"),
        (lambda data: {"other": 1}, "adds 'other'"),
        (lambda data: data["missing"], "KeyError"),
    ],
)
def test_a_model_validator_whose_change_cannot_be_kept_is_refused(change, message):
    with pytest.raises(UpdateError, match=message):
        with_rule("before", lambda cls, data: data | change(data)).write({"name": "a"})


def test_a_write_that_model_post_init_rejects_is_refused():
    class Stock(StateSchema):
        qty: int = 0

        def model_post_init(self, context):
            assert self.qty >= 0, "below zero"

    thread = Thread(Stock)
    with pytest.raises(UpdateError, match="below zero"):
        thread.write({"qty": -1})
    assert thread.write({"qty": 1}) == {"qty": 1}


class Score(BaseModel):
    points: int = Field(ge=0)

    @cached_property
    def doubled(self):
        return 2 * self.points


def clamp(scores, cap=50):
    for score in scores:
        score.points = min(score.points, cap)
    return scores


def clamped(state):
    fields = state if isinstance(state, dict) else vars(state)
    clamp(fields["scores"], fields["cap"])
    return state


CLAMPING = {
    "before": lambda cls, data: clamped(data),
    "wrap": lambda cls, data, handler: clamped(handler(data)),
    "after": clamped,
}


def clamping(mode, scores=list[Score], base=StateSchema):
    rule = {"clamp": model_validator(mode=mode)(CLAMPING[mode])}
    return create_model("Board", __base__=base, __validators__=rule, scores=(scores, []), cap=(int, 50))


@pytest.mark.parametrize("durability", ["sync", "async"])
@pytest.mark.parametrize("mode", [*CLAMPING, "composed"])
def test_what_a_model_validator_changes_in_place_is_stored_and_reaches_no_earlier_checkpoint(mode, durability):
    composed = SchemaComposer("Board").add_fields_from_model(clamping("after", base=BaseModel)).build()
    thread = Thread(composed if mode == "composed" else clamping(mode))
    result = thread.write({"scores": [Score(points=99)]}, durability=durability)
    assert result["scores"] == thread.reload()["scores"] == [Score(points=50)]
    assert thread.write({"cap": 10}, durability=durability)["scores"] == thread.reload()["scores"] == [Score(points=10)]
    assert list(thread.graph().get_state_history(CONFIG))[1].values["scores"] == [Score(points=50)]


def test_what_a_model_validator_changes_in_place_is_validated():
    with pytest.raises(UpdateError, match="greater than or equal to 0"):
        Thread(clamping("after")).write({"cap": -1}, input={"scores": [Score(points=1)]})


def test_a_model_validator_may_change_the_items_of_a_reducer_field_in_place():
    thread = Thread(clamping("after", Annotated[list[Score], append]))
    result = thread.write({"cap": 10}, {"scores": [Score(points=30)]}, input={"scores": [Score(points=40)]})
    assert result["scores"] == thread.reload()["scores"] == [Score(points=10)] * 2


def test_a_model_validators_change_to_an_equal_value_is_stored():
    def in_order(self):
        self.x.update({key: float(self.x.pop(key)) for key in sorted(self.x)})
        return self

    rule = {"in_order": model_validator(mode="after")(in_order)}
    thread = Thread(create_model("S", __base__=StateSchema, __validators__=rule, x=(dict, {})))
    assert repr(thread.write({"x": {"b": 1, "a": 2}})) == repr(thread.reload()) == "{'x': {'a': 2.0, 'b': 1.0}}"


def test_a_model_validator_may_not_reorder_a_reducer_field():
    rule = {"order": model_validator(mode="after")(lambda self: self.x.sort() or self)}
    state = create_model("S", __base__=StateSchema, __validators__=rule, x=(Annotated[list[int], append], []))
    with pytest.raises(UpdateError, match="may not change a field that has a reducer"):
        Thread(state).write({"x": [2, 1]})


class Reading(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    level: float
    samples: numpy.ndarray

    @cached_property
    def peak(self):
        return self.samples.max()


@pytest.mark.parametrize("hint", [list[Reading], Annotated[list[Reading], append]], ids=["whole", "reduced"])
@pytest.mark.parametrize("checkpointer", [None, ":memory:"])
def test_a_model_validator_may_normalise_values_that_do_not_equal_themselves(hint, checkpointer):
    def tidy(self):
        for each in self.x:
            each.level, each.samples = round(each.level, 1), each.samples.clip(0, 1)
            assert each.peak <= 1
        return self

    rule = {"tidy": model_validator(mode="after")(tidy)}
    state = create_model("S", __base__=StateSchema, __validators__=rule, x=(hint, []))
    readings = [Reading(level=level, samples=numpy.array([0.5, 2])) for level in (float("nan"), 0.123)]
    first, second = chain(state, write=writes(x=readings)).compile(checkpointer).invoke({}, CONFIG)["x"]
    assert (repr(first.level), second.level, second.samples.tolist()) == ("nan", 0.1, [0.5, 1])


@pytest.mark.parametrize("reducer", [append, lambda old, new: old + new])
@pytest.mark.parametrize("write", [[Score(points=99)], Overwrite([Score(points=99)])])
@pytest.mark.parametrize("base", [StateSchema, BaseModel])
def test_what_a_validator_of_a_whole_reducer_field_changes_in_its_items_is_stored(reducer, write, base):
    thread = Thread(create_model("S", __base__=base, x=(Annotated[list[Score], AfterValidator(clamp), reducer], [])))
    assert thread.write({"x": write}, durability="sync") == thread.reload() == {"x": [Score(points=50)]}


def test_such_a_change_must_be_valid_and_come_to_an_end():
    def lower(scores):
        return clamp(scores, scores[0].points - 1)

    with pytest.raises(UpdateError, match="changes its items each time"):
        after_writes(Annotated[list[Score], append, AfterValidator(lower)], [], [Score(points=9)])
    with pytest.raises(UpdateError, match="greater than or equal to 0"):
        after_writes(Annotated[list[Score], append, AfterValidator(lower)], [], [Score(points=0)])


def test_a_field_validator_changes_no_other_field_through_its_info():
    class Board(StateSchema):
        scores: list[Score] = []
        cap: Annotated[int, AfterValidator(lambda cap, info: clamp(info.data["scores"], cap) and cap)] = 50

    thread = Thread(Board)
    result = thread.write({"cap": 10}, input={"scores": [Score(points=40)]}, durability="sync")
    assert result == thread.reload() == {"scores": [Score(points=40)], "cap": 10}


def test_validators_may_read_a_cached_property_beside_a_live_field_that_is_not_given():
    class Board(StateSchema):
        scores: Annotated[list[Score], append, AfterValidator(lambda all: [s for s in all if s.doubled])] = []
        client: Annotated[object, Live] = None

        @model_validator(mode="before")
        @classmethod
        def in_range(cls, data):
            assert all(score.doubled < 100 for score in data["scores"])
            return data

    assert Thread(Board).write({"scores": [Score(points=1)]})["scores"] == [Score(points=1)]


def test_a_validator_copies_no_field_that_it_does_not_read():
    class Board(StateSchema):
        scores: list[Score] = []
        cap: Annotated[int, AfterValidator(abs)] = 0

        @model_validator(mode="after")
        def capped(self):
            assert self.cap < 100
            return self

        @model_validator(mode="before")
        @classmethod
        def capped_before(cls, data):
            assert data["cap"] < 100
            return data

    with counting_calls(Replica.follow) as calls:
        assert Thread(Board).write({"cap": -1}, input={"scores": [Score(points=1)]})["cap"] == 1
    assert not calls
