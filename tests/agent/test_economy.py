"""Work that a run leaves out, and the signs that nobody can tell."""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

import pytest
from langchain.agents.middleware import AgentMiddleware, wrap_model_call
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer

from schemakit import Agent, Engine, Key, LLMState, StateSchema
from schemakit.events import Token
from schemakit.graph import Task
from schemakit.plugins import Keys
from schemakit.testing import ScriptedModel, call
from tests.agent.support import after_calling, briefs, echo, scripted, texts
from tests.graph.support import THREAD, chain, no_garbage_collector, saved


@pytest.mark.parametrize("thread", [None, "t"])
def test_a_finished_run_is_freed_without_the_garbage_collector(drive, thread):
    seen = []

    def look() -> str:
        """Look."""
        seen.extend(map(weakref.ref, [Task.current(), Task.current().run]))
        return "seen"

    with no_garbage_collector():
        drive(scripted([call("look"), "done"], look)).run("go", thread=thread)
        assert [each() for each in seen] == [None, None]


def test_a_stored_run_with_a_reducer_of_your_own_is_freed_without_the_garbage_collector():
    class Own(StateSchema):
        log: Annotated[list[str], lambda old, new: old + new] = []

    def note(state):
        seen.append(weakref.ref(Task.current().run))
        return {"log": ["noted"]}

    seen = []
    with no_garbage_collector():
        saved(chain(Own, note=note)).invoke({}, THREAD)
        assert seen[0]() is None


def test_callbacks_are_shown_a_runs_input_as_its_fields(drive):
    class Inputs(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, *, name, **options):
            seen[name] = {field: inputs[field] for field in inputs} if name == "agent" else None

    seen = {}
    drive(scripted(["done"])).run("go", config={"callbacks": [Inputs()]})
    assert {name: texts(value) for name, value in seen["agent"].items()} == {"messages": ["go"]}


def test_each_token_arrives_before_the_next_is_made():
    class Waiting(ScriptedModel):
        def _stream(self, *args, **options):
            for letter in "abc":
                yield ChatGenerationChunk(message=AIMessageChunk(letter))
                assert read.acquire(timeout=10)

    read, tokens = threading.Semaphore(0), []
    for event in Agent(Engine(Waiting())).stream("go"):
        if isinstance(event, Token):
            tokens.append(event.text)
            read.release()
    assert tokens == ["a", "b", "c"]


def test_tokens_that_pile_up_arrive_one_by_one_and_in_order(drive):
    class Fast(ScriptedModel):
        def _stream(self, *args, **options):
            return (ChatGenerationChunk(message=AIMessageChunk(word)) for word in words)

    words = [f"{at} " for at in range(2000)]
    *events, result = drive(Agent(Engine(Fast()))).stream("go")
    assert ([event.text for event in events], result.output) == (words, "".join(words))


def test_what_a_model_writes_to_the_stream_keeps_its_place_among_the_tokens(drive):
    class Noisy(ScriptedModel):
        def _stream(self, *args, **options):
            for letter in "ab":
                yield ChatGenerationChunk(message=AIMessageChunk(letter))
                get_stream_writer()(letter.upper())

    *events, _ = drive(Agent(Engine(Noisy()))).stream("go")
    assert [event.text if isinstance(event, Token) else event.data for event in events] == ["a", "A", "b", "B"]


def test_a_middlewares_hook_may_be_any_callable():
    @dataclass
    class Count:
        calls: int = 0

        def __call__(self, state, runtime):
            self.calls += 1

    class Counting(AgentMiddleware):
        before_model = Count()

    scripted(["done"], plugins=[Counting()]).run("go")
    assert Counting.before_model.calls == 1


def test_a_keyed_childs_namespace_is_read_once_a_call(drive):
    class Counting(InMemorySaver):
        def get_tuple(self, config):
            reads[config["configurable"].get("checkpoint_ns", "")] += not config["configurable"].get("checkpoint_id")
            return super().get_tuple(config)

    class Part(LLMState):
        part: Annotated[str, Key]

    reads = Counter()
    child = scripted(briefs, name="child", state=Part)
    script = after_calling(call("child", task="hi", part="a"))
    lead = drive(scripted(script, subagents=[child], plugins=[Keys()], checkpointer=Counting()))
    assert [lead.run("go", thread="t").output for _ in range(2)] == ["hi", "hi+hi"]
    assert list(reads.values()) == [2, 2]


def test_what_middleware_does_to_a_tool_lasts_for_one_call():
    @wrap_model_call
    def stress(request, handler):
        request.tools[0].description += "!"
        seen.append(request.tools[0].description)
        return handler(request)

    seen = []
    scripted([call("echo", text="x"), "done"], echo, plugins=[stress]).run("go")
    assert seen == ["Repeat the text.!"] * 2
