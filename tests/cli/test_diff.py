"""Each verdict is held against what happens when a stored thread is really opened by the new code."""

import json
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import interrupt
from pydantic import AfterValidator, ConfigDict, Field, HttpUrl, create_model
from typing_extensions import TypeAliasType, TypedDict

from schemakit import (
    Agent,
    Engine,
    Key,
    Live,
    LLMState,
    MultiAgent,
    Private,
    SchemakitError,
    StateGraph,
    StoredStateError,
    migration,
)
from schemakit.plugins import Keys, LoopGuard
from schemakit.reducers import append
from schemakit.testing import ScriptedModel, call
from tests.storage.support import agent_with, ask, on, raw_bytes


def model(name="Item", extra="ignore", **fields):
    return create_model(name, __config__=ConfigDict(extra=extra), **fields)


def state(version=1, migrations=(), **fields):
    base = type("State", (LLMState,), {f"to_{to}": migration(to=to)(step) for to, step in migrations}, version=version)
    return create_model("State", __base__=base, **fields)


def bounded(kind, **limits):
    return Annotated[kind, Field(**limits)]


def tree(value):
    return create_model("Tree", value=value, kids=(list["Tree"], []))  # noqa: F821


@pytest.fixture
def diff(cli, monkeypatch):
    def diff(old, new, *flags):
        monkeypatch.setitem(sys.modules, "app", module := ModuleType("app"))
        module.old, module.new = old, new
        Path("old.json").write_text(cli("show", "app:old", "--json").out)
        return cli("diff", "old.json", "app:new", *flags)

    return diff


def agent_on(schema, saver=None, script=lambda prompt: "ok", **options):
    return Agent(Engine(ScriptedModel(script)), state=schema, checkpointer=saver, **options)


def reopened(old, new, **values):
    saver = InMemorySaver()
    agent_on(old, saver).run({"messages": ["hi"], **values}, thread="t")
    return agent_on(new, saver).run({"messages": ["again"]}, thread="t").state


@dataclass
class Point:
    a: int


class Maybe(TypedDict, total=False):
    a: int


Item, Cat, Dog = model(a=int), model("Cat", a=int), model("Dog", a=int)
Red, RedOrBlue = Enum("Colour", {"RED": "red"}), Enum("Colour", {"RED": "red", "BLUE": "blue"})
Tagged = [model(name, kind=Literal[name], a=int) for name in "ABC"]
Nested = TypeAliasType("Nested", "int | list[Nested]")
Wider = TypeAliasType("Wider", "float | list[Wider]")
DAY = date(2030, 1, 31)

SAFE = [
    (int, float, 1),
    (int, int | None, 1),
    (int | str, str | int | bytes, "a"),
    (bool, bool | None, True),
    (date, datetime, DAY),
    (date, str, DAY),
    (str, Path, "a"),
    (Literal["a"], Literal["a", "b"], "a"),
    (Literal["a", "bb"], bounded(str, max_length=2), "bb"),
    (Red, RedOrBlue, Red.RED),
    (Red, str, Red.RED),
    (Literal["red"], Red, "red"),
    (set[int], list[float], {1}),
    (list[int], tuple[int, ...], [1]),
    (list[int], Sequence[int], [1]),
    (Sequence[int], Sequence[float], (1,)),
    (tuple[int, int], list[int], (1, 2)),
    (dict[str, int], dict[str, int | None], {"a": 1}),
    (list[Item], Any, [{"a": 1}]),
    (Item, model(a=float, b=(str, "")), {"a": 1}),
    (Item, model("Renamed", a=int), {"a": 1}),
    (Item, Point, {"a": 1}),
    (Item, Maybe, {"a": 1}),
    (Item, dict[str, int], {"a": 1}),
    (Item, model(extra="allow"), {"a": 1}),
    (model(b=(int, 0)), dict[str, int], {}),
    (model(b=(int, 0)), Any, {}),
    (model(a=(int, 0)), Item, {}),
    (Cat | Dog, Dog | Cat, Dog(a=1)),
    (Cat | Dog, Cat | model("Hound", a=int), Dog(a=1)),
    (Cat, Cat | model("Bird", wings=int), {"a": 1}),
    (Tagged[0] | Tagged[1], Tagged[2] | Tagged[1] | Tagged[0], {"kind": "B", "a": 1}),
    (tree(int), tree(float), {"value": 1, "kids": [{"value": 2}]}),
    (Nested, Wider, [1, [2]]),
    (HttpUrl, str | None, "https://example.com"),
    (bounded(int, ge=5), bounded(int, gt=0), 5),
    (bounded(int, gt=0), bounded(int, ge=1), 1),
    (bounded(int, multiple_of=4), bounded(int, multiple_of=2), 4),
    (bounded(str, max_length=2, pattern="^a"), bounded(str, max_length=3), "ab"),
    (bounded(int | None, le=3), bounded(int | None, le=4), 3),
    (int, Annotated[int, AfterValidator(lambda value: 1 // 0)], 1),
]
UNSAFE = [
    (str, int, "a"),
    (float, int, 1.5),
    (bool, int, True),
    (int | None, int, None),
    (int | str, int, "a"),
    (Any, int, "a"),
    (str, date, "a"),
    (datetime, date, datetime(2030, 1, 1, 12)),
    (str, Literal["a"], "b"),
    (Literal["a", "b"], Literal["a"], "b"),
    (Literal["a", "bb"], bounded(str, max_length=1), "bb"),
    (RedOrBlue, Red, RedOrBlue.BLUE),
    (str, list[str], "a"),
    (list[int], set[int], [1, 1]),
    (list[int], tuple[int, int], [1]),
    (tuple[int, int], tuple[int, int, int], (1, 2)),
    (Sequence[int], list[int], (1,)),
    (deque[int], list[int], deque([1], maxlen=2)),
    (dict[str, int], dict[int, int], {"a": 1}),
    (dict[str, int], Item, {"b": 1}),
    (list[Item], list[model(a=int, b=str)], [{"a": 1}]),
    (dict[str, list[Item]], dict[str, list[model(a=str)]], {"k": [{"a": 1}]}),
    (Item, model(b=(int, 0)), {"a": 1}),
    (Maybe, Item, {}),
    (model(extra="allow"), model(), {"b": 1}),
    (Cat | Dog, Cat, Dog(a=1)),
    (Cat | Dog, Cat | int, Dog(a=1)),
    (Cat | Dog, Any, Dog(a=1)),
    (Cat, Dog | Cat, {"a": 1}),
    (Item, Cat | Dog, {"a": 1}),
    (date | str, str, DAY),
    (Tagged[0] | Tagged[1], Tagged[0] | Tagged[2], {"kind": "B", "a": 1}),
    (tree(float), tree(int), {"value": 1.5}),
    (Wider, Nested, [[1.5]]),
    (str, HttpUrl, "a"),
    (set[tuple[int, int]], set[Any], {(1, 2)}),
    (dict[tuple[int, int], int], Any, {(1, 2): 3}),
    (date, bounded(str, max_length=2), DAY),
    (int, bounded(int, ge=0), -1),
    (bounded(float, ge=0), bounded(float, gt=0), 0.0),
    (bounded(int | None, le=4), bounded(int | None, le=3), 4),
    (list[int], bounded(list[int], max_length=1), [1, 2]),
    (list[str], list[bounded(str, min_length=1)], [""]),
    (bounded(str, pattern="^a"), bounded(str, pattern="^b"), "a"),
    (Item, model(a=bounded(int, lt=1)), {"a": 1}),
]


@pytest.mark.parametrize(("before", "after", "value"), SAFE)
def test_a_type_change_that_is_called_safe_opens(diff, before, after, value):
    old, new = state(x=before), state(x=after)
    assert "x" in reopened(old, new, x=value)
    assert diff(old, new).code == 0


@pytest.mark.parametrize(("before", "after", "value"), UNSAFE)
def test_a_type_change_that_is_said_to_need_a_migration_does(diff, before, after, value):
    old, new = state(x=before), state(x=after)
    with pytest.raises(StoredStateError):
        reopened(old, new, x=value)
    assert diff(old, new).code == 1


def test_a_new_member_that_would_take_over_stored_values_needs_a_migration(diff):
    old, new = state(x=date), state(x=date | str)
    assert reopened(old, new, x=DAY).x == "2030-01-31"
    assert diff(old, new).row("x", "needs migration", "could be read as a str")


def rename(cls, data):
    return {("y" if name == "x" else name): value for name, value in data.items()}


def keep(cls, data):
    return data


X = (list[int], [])


@pytest.mark.parametrize(
    ("old", "new", "opens", "words"),
    [
        (state(), state(x=X), True, ("x", "safe", "added")),
        (state(), state(x=int), False, ("x", "needs migration", "required")),
        (state(x=X), state(), False, ("x", "needs migration", "removed")),
        (state(x=X), state(x=list[int]), True, ("x", "safe", "now required")),
        (state(x=X), state(x=(Annotated[list[int], append, Private], [])), True, ("x", "safe", "reducer")),
        (state(x=X), state(x=(Annotated[list[int], Live], [])), False, ("x", "needs migration", "no longer stored")),
        (state(x=(Annotated[int, Live], 0)), state(), True, ("x", "safe", "never stored")),
        (state(x=(str, None)), state(x=(str, "")), False, ("x", "needs migration", "None")),
        (state(x=X), state(2, [(2, rename)], y=X), True, ("x", "migrated")),
        (state(x=X), state(2, x=X), False, ("needs migration", "to=2")),
        (state(x=X), state(3, [(3, rename)], y=X), False, ("needs migration", "to=2")),
        (state(2, [(2, keep)], x=X), state(2, [(2, rename)], y=X), False, ("x", "needs migration")),
        (state(2, x=X), state(x=X), False, ("needs migration", "went back")),
    ],
)
def test_fields_and_versions(diff, old, new, opens, words):
    written = {"x": [1]} if "x" in old.model_fields and old.model_fields["x"].default == [] else {}
    if opens:
        assert reopened(old, new, **written).stop_reason == "completed"
    else:
        with pytest.raises(SchemakitError):
            reopened(old, new, **written)
    shown = diff(old, new)
    assert (shown.code, shown.row(*words)) == (int(not opens), True)


def test_a_migration_that_was_taken_away_is_missed(diff):
    assert diff(state(2, [(2, keep)]), state(2)).row("needs migration", "threads at version 1")


def test_the_place_of_a_nested_problem_is_named(diff):
    old, new = state(x=list[model(inner=Item)]), state(x=list[model(inner=model(a=str))])
    [change] = diff(old, new, "--json").json["changes"]
    assert change["change"] == "x[].inner.a: a stored int does not fit str"


def test_the_runtimes_and_plugins_fields_need_no_migration(diff):
    saver = InMemorySaver()
    old = agent_on(state(), saver, plugins=[LoopGuard()])
    new = Agent(Engine(ScriptedModel([Item(a=1)]), output_schema=Item), state=state(), checkpointer=saver)
    old.run("hi", thread="t")
    assert new.run("again", thread="t").output == Item(a=1)
    assert diff(old, new).code == 0


def test_a_childs_state_is_judged_too(diff):
    saver = InMemorySaver()

    def lead(kind, default):
        child = agent_on(state(topic=Annotated[str, Key], x=(Annotated[kind, Private], default)), name="kid")
        return agent_on(state(), saver, [call("kid", task="t", topic="a"), "ok"], subagents=[child], plugins=[Keys()])

    old, new = lead(str, "a"), lead(int, 1)
    old.run("hi", thread="t")
    with pytest.raises(StoredStateError):
        new.get_state("t", child="kid", key="a")
    shown = diff(old, new)
    assert (shown.code, shown.row("kid", "x", "needs migration")) == (1, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_saved_by_windows_loads_the_same(cli, diff, encoding):
    expected = diff(state(x=Literal["é", "ü"]), state(x=Literal["é"]))
    text = json.dumps(json.loads(Path("old.json").read_text()), indent=1, ensure_ascii=False)
    Path("old.json").write_text(text, encoding=encoding, newline="\r\n")
    assert cli("diff", "old.json", "app:new") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), (b"", "not valid JSON"), (b'"\xe9"', "not UTF-8"), (b"{}", "not a snapshot")],
)
def test_a_bad_snapshot_is_not_taken_for_a_missing_migration(cli, content, message):
    if content is not None:
        Path("old.json").write_bytes(content)
    assert message in cli("diff", "old.json", "tests.cli.shop:Shop").error


def first_of_x(cls, old):
    return old | {"x": old["x"][0]}


def test_a_migration_that_was_not_run_is_not_called_safe(diff):
    old, new = state(x=X), state(2, [(2, first_of_x)], x=(int, 0))
    shown = diff(old, new)
    assert (shown.code, "safe" in shown.out, shown.row("--db")) == (0, False, True)
    assert diff(old, new, "--json").json["safe"] is None


@pytest.mark.parametrize("target", [agent_on, lambda schema: schema], ids=["agent", "class"])
def test_stored_threads_are_opened_and_those_that_fail_are_named(diff, database, target):
    old, new = state(x=X), state(2, [(2, first_of_x)], x=(int, 0))
    with agent_on(old, database) as agent:
        for thread, x in (("full", [1]), ("empty", [])):
            agent.run({"messages": ["hi"], "x": x}, thread=thread, config={"metadata": {"kind": thread}})
    before, flags = raw_bytes(database), (target(old), target(new), "--db", database)
    shown = diff(*flags)
    assert (shown.code, shown.row("empty", "IndexError"), shown.row("Opened 1 of 2")) == (1, True, True)
    assert ("full" in shown.out, "safe" in shown.out) == (False, False)
    assert diff(*flags, "--metadata", "kind=full").row("Stored threads are safe")
    assert diff(*flags, "--metadata", "kind=none", "--json").json["safe"] is None
    assert raw_bytes(database) == before


def family(schema, name="kid", tools=(), plugins=(), **options):
    kid = agent_with(*(call(tool.__name__) for tool in tools), tools=tools, name=name, state=schema)
    middle = agent_with(call(name, task="t"), name="middle", subagents=[kid], plugins=list(plugins))
    return agent_with(call("middle", task="t"), subagents=[middle], plugins=list(plugins), **options)


def team(schema, name="kid", tools=(), plugins=(), **options):
    kid = agent_with(*(call(tool.__name__) for tool in tools), tools=tools, name=name, state=schema)
    return MultiAgent([kid], plugins=list(plugins), **options)


@pytest.mark.parametrize("parent", [family, team])
@pytest.mark.parametrize("how", [{"tools": [ask]}, {"plugins": [Keys(by="name")]}], ids=["paused", "remembered"])
def test_children_are_opened_too_and_a_renamed_one_is_noticed(diff, parent, how):
    with parent(state(x=X), checkpointer="t.db", **how) as old:
        old.run("hi", thread="t")
    opened = diff(old, parent(state(2, [(2, keep)], x=X), **how), "--db", "t.db", "--json").json
    assert (opened["safe"], opened["threads"]) == (True, {"opened": 1, "failed": {}, "unchecked": []})
    broken = diff(old, parent(state(2, [(2, first_of_x)], x=(int, 0)), **how), "--db", "t.db")
    assert (broken.code, broken.row("kid", "IndexError")) == (1, True)

    renamed = parent(state(x=X), name="child", **how)
    shown = diff(old, renamed)
    assert (shown.code, shown.row("child kid", "renamed"), "are safe" in shown.out) == (1, True, False)
    assert "'kid'" in diff(old, renamed, "--db", "t.db", "--json").json["threads"]["failed"]["t"]


@pytest.mark.parametrize("depth", [0, 1])
def test_a_thread_that_is_paused_at_a_node_that_is_gone_fails(diff, depth):
    def graph(node, checkpointer=None):
        builder = StateGraph(LLMState).add_node(node, lambda state: interrupt("?")).set_entry_point(node)
        if depth:
            builder = StateGraph(LLMState).add_node("inner", builder.compile()).set_entry_point("inner")
        return builder.compile(checkpointer)

    (old := graph("confirm", "t.db")).invoke({"messages": ["hi"]}, on("t"))
    assert diff(old, graph("confirm"), "--db", "t.db", "--json").json["threads"]["unchecked"] == []
    shown = diff(old, graph("approve"), "--db", "t.db")
    assert (shown.code, shown.row("paused at 'confirm'"), "No change" in shown.out) == (1, True, False)


def test_a_database_that_is_not_there_is_not_taken_for_one_that_opens(diff):
    assert "no database" in diff(state(), state(), "--db", "typo.db").error
    assert "needs --db" in diff(state(), state(), "--metadata", "a=1").error


GRAPHS = """
from dataclasses import dataclass
from typing import TypedDict
from langgraph.types import interrupt
from pydantic import BaseModel
from schemakit import StateGraph

{head}
    text: str

{head_with_more}
    text: str
    count: int{default}

def built(state, child="child"):
    inner = StateGraph(state).add_node("ask", lambda state: {{"text": interrupt("?")}}).set_entry_point("ask").compile()
    return StateGraph(state).add_node(child, inner).set_entry_point(child).compile()

old, grown, renamed = built(Old), built(New), built(Old, "other")
"""


@pytest.mark.parametrize("head", ["class {}(TypedDict):", "@dataclass\nclass {}:", "class {}(BaseModel):"])
def test_a_graph_of_any_state_class_is_shown_and_its_threads_are_tried(cli, head, monkeypatch):
    default = "" if "TypedDict" in head else " = 0"
    source = GRAPHS.format(head=head.format("Old"), head_with_more=head.format("New"), default=default)
    monkeypatch.setitem(sys.modules, "graphs", graphs := ModuleType("graphs"))
    exec(source, vars(graphs))
    with graphs.old.builder.compile("live.db").threads as threads:
        graphs.old.builder.compile(threads).invoke({"text": "hi"}, on("t"))
    assert cli("show", "graphs:old").row("child", "Old, version 1")
    Path("old.json").write_text(cli("show", "graphs:old", "--json").out)
    grown = cli("diff", "old.json", "graphs:grown", "--db", "live.db", "--json")
    assert (grown.code, grown.json["threads"]) == (0, {"opened": 1, "failed": {}, "unchecked": []})
    renamed = cli("diff", "old.json", "graphs:renamed")
    assert (renamed.code, renamed.row("(child child)", "renamed")) == (1, True)
    assert list(cli("diff", "old.json", "graphs:renamed", "--db", "live.db", "--json").json["threads"]["failed"]) == [
        "t"
    ]
