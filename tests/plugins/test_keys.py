import os
import signal
import sys
import threading
from collections import Counter
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import Field

from schemakit import Key, LLMState, MultiAgent, Private, SchemaError, Shared, StoredStateError, Update, UpdateError
from schemakit.plugins import Approval, Keys
from schemakit.reducers import add
from schemakit.testing import call
from tests.agent.support import after_calling, ask, briefs, in_another_process, results, scripted, texts


class Review(LLMState):
    module: Annotated[str, Key]
    count: Annotated[int, add, Shared] = 0
    visits: Annotated[int, add, Private] = 0


def relay(prompt):
    """The user's message lists the calls to make, as `child/module/task`."""
    if prompt[-1].type == "tool":
        last_reply = max(at for at, message in enumerate(prompt) if message.type == "ai")
        return " | ".join(texts(prompt[last_reply + 1 :]))
    parts = (order.split("/") for order in prompt[-1].text.split(" "))
    return [call(child, module=module, task=task) for child, module, task in parts]


def lead_of(*children, by=None, **options):
    children = children or [scripted(briefs, name=name, state=Review) for name in "rs"]
    return scripted(relay, name="lead", subagents=children, plugins=[Keys(by)], **options)


def test_each_child_and_key_has_one_lasting_memory(drive, checkpointer):
    with lead_of(checkpointer=checkpointer) as lead:
        assert drive(lead).run("r/a/1 r/b/2 s/a/3", thread="t").output == "1 | 2 | 3"
    with lead_of(checkpointer=checkpointer) as lead:
        result = drive(lead).run("s/a/4 r/b/5 r/a/6 s/b/7", thread="t")
        assert result.output == "3+4 | 2+5 | 1+6 | 7"
        assert result.state.agent_outputs == {"r:a": "1+6", "r:b": "2+5", "s:a": "3+4", "s:b": "7"}
        assert result.state.agent_states["r:b"] == {"module": "b"}
        assert (result.usage.model_calls, result.state.usage.model_calls) == (6, 11)
        assert drive(lead).run("r/a/8", thread="other").output == "8"


def test_memory_is_read_forked_and_deleted_with_its_thread(drive, checkpointer):
    with lead_of(checkpointer=checkpointer) as agent:
        lead = drive(agent)
        lead.run("r/a/1", thread="t")
        then = lead.history("t")[0].checkpoint
        lead.run("r/a/2 r/b/2", thread="t")
        assert texts(lead.get_state("t", child="r", key="a").messages) == ["1", "1", "2", "1+2"]
        assert lead.run("r/a/3 r/b/3", thread="t", checkpoint=then).output == "1+3 | 3"
        assert lead.run("r/a/4", thread="t").output == "1+3+4"
        with pytest.raises(StoredStateError, match="no memory of 'r' for the key 'z'"):
            lead.get_state("t", child="r", key="z")
        with pytest.raises(StoredStateError, match="no child 'x'"):
            lead.get_state("t", child="x", key="a")
        lead.delete_thread("t")
        assert lead.run("r/a/5", thread="t").output == "5"


def test_any_non_empty_string_is_a_key(checkpointer):
    keys = ["a:b", "a|b", "a", "A", "\0", "é🙂", "..", "x" * 5000]
    with lead_of(checkpointer=checkpointer) as lead:
        for turn in "12":
            result = lead.run(" ".join(f"r/{key}/{turn}" for key in keys), thread="t")
        assert result.output == " | ".join(["1+2"] * len(keys))
        assert [lead.get_state("t", child="r", key=key).module for key in keys] == keys
        assert "non-empty" in lead.run("r//3", thread="t").output


def test_shared_and_private_fields_stay_right_when_a_child_is_called_again(drive, checkpointer):
    def bump(state: Review) -> Update:
        return Update(f"{state.count},{state.visits}", count=1, visits=1)

    with lead_of(
        scripted(after_calling(call("bump")), bump, name="r", state=Review), checkpointer=checkpointer
    ) as lead:
        assert drive(lead).run({"messages": "r/a/x r/b/x", "count": 10}, thread="t").state.count == 12
        result = drive(lead).run("r/a/x r/c/x", thread="t")
    assert (result.output, result.state.count) == ("12,1 | 12,0", 14)


def test_by_name_gives_one_memory_and_by_function_any(drive):
    single = drive(lead_of(by="name"))
    assert [single.run(order, thread="t").output for order in ("r/a/1", "r/b/2 s/b/3")] == ["1", "1+2 | 3"]
    assert single.get_state("t", child="r").module == "b"
    chosen = drive(lead_of(by=lambda call: call.args["module"].lower().strip("-") or None))
    assert [chosen.run(order, thread="t").output for order in ("r/a/1 r/-/2", "r/A/3 r/-/4")] == ["1 | 2", "1+3 | 4"]


def test_keys_with_nothing_to_read_is_refused():
    with pytest.raises(SchemaError, match="no Key field"):
        lead_of(scripted([], name="plain"))
    with pytest.raises(SchemaError, match="has none"):
        scripted([], plugins=[Keys("name")])
    with pytest.raises(SchemaError, match="mark it Key"):
        Keys(by="module")


def test_a_key_is_made_of_validated_values_in_a_fixed_order():
    class Order(LLMState):
        number: Annotated[int, Key]
        tags: Annotated[frozenset[str], Key, Field(default_factory=frozenset)]

    calls = [call("o", task="1", number=7, tags=list("dcba")), call("o", task="2", number="7", tags=list("abcd"))]
    lead = scripted([*calls, "done"], subagents=[scripted(briefs, name="o", state=Order)], plugins=[Keys()])
    assert lead.run("go").state.agent_outputs == {'o:[7,["a","b","c","d"]]': "1+2"}


def test_a_key_that_is_shared_takes_the_parents_value():
    class Customer(LLMState):
        customer: Annotated[str, Key, Shared] = ""

    child = scripted(briefs, name="c", state=Customer)
    lead = scripted(after_calling(call("c", task="x")), subagents=[child], plugins=[Keys()])
    assert [lead.run({"messages": "go", "customer": who}, thread="t").output for who in "aba"] == ["x", "x", "x+x"]


def test_one_key_twice_in_a_turn_is_refused_before_either_runs(drive, checkpointer):
    with lead_of(checkpointer=checkpointer) as lead:
        state = drive(lead).run("r/a/1 r/b/2 r/a/3", thread="t").state
        assert [message.status for message in results(state)] == ["error", "success", "error"]
        assert len(lead.children[0].engine.model.prompts) == 1
        assert drive(lead).run("r/a/4 r/b/5", thread="t").output == "4 | 2+5"


def test_code_may_use_a_key_twice_in_turn_but_not_beside_another_call(drive):
    first = threading.Event()

    def twice(state) -> list:
        answers = [state.tool_instances["r"].invoke({"task": task, "module": "a"}) for task in "12"]
        first.set()
        return answers

    def beside(state) -> str:
        assert first.wait(20)
        with pytest.raises(UpdateError, match="twice in one step"):
            state.tool_instances["r"].invoke({"task": "3", "module": "a"})
        return "refused"

    child = scripted(briefs, name="r", state=Review)
    lead = scripted(after_calling(call("twice"), call("beside")), twice, beside, subagents=[child], plugins=[Keys()])
    assert drive(lead).run("go", thread="t").output == '["1","1+2"] | refused'


def test_keys_nest(drive, checkpointer):
    def forward(prompt):
        return prompt[-1].text if prompt[-1].type == "tool" else call("leaf", module="k", task=prompt[-1].text)

    leaf = scripted(briefs, name="leaf", state=Review)
    middle = scripted(forward, name="m", state=Review, subagents=[leaf], plugins=[Keys()])
    with lead_of(middle, checkpointer=checkpointer) as lead:
        drive(lead).run("m/a/1 m/b/2", thread="t")
        result = drive(lead).run("m/b/3 m/a/4", thread="t")
        assert (result.output, result.state.usage.model_calls) == ("2+3 | 1+4", 16)
        assert drive(lead).get_state("t", child=["m", "leaf"], key=["b", "k"]).final_output == "2+3"


def test_a_child_that_failed_remembers_its_brief_once_and_is_counted_once(drive):
    lead = drive(lead_of(scripted(["one", OSError("down"), briefs], name="r", state=Review)))
    turns = [lead.run(f"r/a/{turn}", thread="t") for turn in "123"]
    assert [list(turn.state.agent_errors) for turn in turns] == [[], ["r:a"], []]
    assert (turns[2].output, turns[2].state.usage.model_calls) == ("1+2+3", 8)


def test_keyed_children_pause_on_every_turn_and_no_answer_is_replayed(drive, checkpointer):
    def script(prompt):
        if prompt[-1].type == "tool":
            return ",".join(message.text for message in prompt if message.type == "tool")
        return call("ask", question=prompt[-1].text)

    with lead_of(scripted(script, ask, name="r", state=Review), checkpointer=checkpointer) as agent:
        lead = drive(agent)
        for order in ("r/a/1 r/b/2", "r/b/3 r/a/4"):
            result = lead.run(order, thread="t")
            for _ in range(2):
                pause = result.pending[-1]
                result = lead.resume("t", {pause.id: pause.key})
        assert (result.output, result.usage.model_calls) == ("2=b,3=b | 1=a,4=a", 6)
        lead.run("r/a/dropped", thread="t")
        (pause,) = lead.run("r/a/5", thread="t").pending
        assert lead.resume("t", {pause.id: "!"}).output == "1=a,4=a,5=!"


def test_a_member_with_memory_hears_each_message_of_its_team_once(drive):
    def says(name):
        return scripted(lambda prompt: f"{name}{len(prompt)}", name=name)

    first = says("a")
    team = drive(MultiAgent([first, says("b")], plugins=[Keys(by="name")]))
    for turn in ("one", "two"):
        team.run(turn, thread="t")
    assert texts(team.get_state("t", child="a").messages)[:-1] == ["one", "a1", "b3", "two"]


def killable_lead(database, folder):
    def work(state: Review) -> Update:
        with Path(folder, "ran").open("a") as log:
            log.write(state.module)
        if state.module == "c" and Path(folder, "fatal").exists():
            Path(folder, "fatal").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return Update("worked", count=1)

    def script(prompt):
        return briefs(prompt) if prompt[-1].type == "tool" else call("work")

    return lead_of(scripted(script, work, name="r", state=Review), checkpointer=database)


def run_until_killed(database, folder):
    killable_lead(database, folder).run("r/a/2 r/b/2 r/c/2 r/d/2", thread="t", config={"max_concurrency": 1})


def test_after_a_kill_finished_siblings_do_not_run_again_and_no_brief_is_doubled(database, tmp_path):
    with killable_lead(database, tmp_path) as lead:
        lead.run("r/a/1 r/c/1", thread="t")
        (tmp_path / "ran").write_text("")
        (tmp_path / "fatal").touch()
        assert in_another_process(run_until_killed, database, str(tmp_path)) == -signal.SIGKILL
        result = lead.resume("t")
    assert (result.output, result.state.count, result.usage.model_calls) == ("1+2 | 2 | 1+2 | 2", 6, 10)
    assert sorted((tmp_path / "ran").read_text()) == list("abccd")


def test_two_hundred_parallel_keys_cost_no_more_each_than_twenty(tmp_path):
    def calls_for_each(keys):
        counts = Counter()

        def count(frame, event, argument):
            counts[threading.get_ident()] += event == "call"

        with lead_of(checkpointer=tmp_path / f"{keys}.db") as lead:
            threading.setprofile(count)
            sys.setprofile(count)
            try:
                result = lead.run(" ".join(f"r/{key}/x" for key in range(keys)), thread="t")
            finally:
                sys.setprofile(None)
                threading.setprofile(None)
        assert len(result.state.agent_outputs) == keys
        return counts.total() / keys

    assert calls_for_each(200) < 1.1 * calls_for_each(20)


def test_what_a_child_handed_up_as_it_failed_is_not_handed_up_again(drive):
    class Tally(LLMState):
        count: Annotated[int, add, Shared] = 0

    def bump() -> Update:
        return Update("bumped", count=1)

    def key_of(call):
        if call.name == "b" and call.args["task"] == "1":
            raise LookupError

    members = [scripted(after_calling(call("bump")), bump, name=name, state=Tally) for name in "ab"]
    team = MultiAgent(members, mode="parallel", plugins=[Keys(by=key_of)])
    script = [call("team", task="1"), "failed", call("team", task="2"), "done"]
    lead = drive(scripted(script, subagents=[team], plugins=[Keys(by="name")]))
    states = [lead.run("go", thread="t", config={"max_concurrency": 1}).state for _ in range(2)]
    assert [(state.count, list(state.agent_errors)) for state in states] == [(1, ["team"]), (3, [])]
    assert states[1].usage.model_calls == 10


def test_a_call_that_is_edited_onto_a_finished_calls_key_does_not_take_its_memory(drive):
    lead = drive(scripted(relay, subagents=lead_of().children, plugins=[Keys(), Approval(["r"])]))
    first, second = lead.run("r/a/1 r/b/2", thread="t").pending
    lead.resume("t", {first.id: {"type": "approve"}})
    state = lead.resume("t", {second.id: {"type": "edit", "args": {"task": "2", "module": "a"}}}).state
    assert [message.status for message in results(state)] == ["success", "error"]
    assert texts(lead.get_state("t", child="r", key="a").messages) == ["1", "1"]
