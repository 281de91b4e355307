"""What holds for a provider's reply holds when a pipeline or a router class stands between it and the engine."""

from functools import reduce
from operator import add
from typing import Any

import pytest
from langchain.agents.middleware import ModelRetryMiddleware, wrap_model_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langgraph.constants import TAG_NOSTREAM
from langgraph.types import interrupt

from schemakit import Agent, Engine
from schemakit.events import Discard, Token
from tests.agent.test_events import as_shown, as_stored
from tests.providers.mock import Call, Failure, Reply
from tests.providers.playback import SAYING
from tests.providers.test_usage import rebuilt


class Router(BaseChatModel):
    """Gives what `edit` makes of the whole reply, which it reads as a stream."""

    inner: Any
    edit: Any = lambda reply: reply

    @property
    def _llm_type(self):
        return "router"

    def bind_tools(self, tools, **options):
        return self.model_copy(update={"inner": self.inner.bind_tools(tools, **options)})

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.edit(reduce(add, self.inner.stream(messages))))])


class StreamingRouter(Router):
    """Gives what `edit` makes of each chunk."""

    def _stream(self, messages, stop=None, run_manager=None, **options):
        return (ChatGenerationChunk(message=self.edit(chunk)) for chunk in self.inner.stream(messages))


def with_new_ids(reply):
    return AIMessage(reply.text, tool_calls=[call | {"id": f"my_{call['id']}"} for call in reply.tool_calls])


def shouted(reply):
    return AIMessageChunk(reply.text.upper())


def kinds_of(events):
    return [type(event) for event in events if isinstance(event, Token | Discard)]


WRAPPED = {
    "bare": lambda model: model,
    "retry": lambda model: model.with_retry(wait_exponential_jitter=False),
    "fallback": lambda model: model.with_fallbacks([model]),
}


@pytest.mark.parametrize("wrap", WRAPPED)
def test_a_routers_tokens_and_calls_arrive_once(provider, client, drive, wipe, wiped, wrap):
    provider.script += [Reply("Let me see.", [Call("wipe", {"path": "/tmp/old"})]), "It is done."]
    model = WRAPPED[wrap](StreamingRouter(inner=client()))
    *events, result = drive(Agent(Engine(model, tools=[wipe]))).stream("Go.")
    assert (as_shown(events), kinds_of(events), wiped) == (as_stored(result), [Token] * 6, ["/tmp/old"])


def test_only_a_routers_own_words_are_shown_and_a_failed_attempt_is_discarded(provider):
    provider.script += [Failure(after=Reply("Half")), "It is done."]
    *events, _ = Agent(Engine(WRAPPED["retry"](StreamingRouter(inner=provider.openai(), edit=shouted)))).stream("Go.")
    assert [getattr(event, "text", None) for event in events] == ["HALF", None, "IT IS", " DONE", "."]


@pytest.mark.parametrize(
    "around",
    [
        lambda model: Router(inner=model),
        lambda model: Router(inner=model, edit=with_new_ids),
        lambda model: Router(inner=Router(inner=model, edit=with_new_ids), edit=with_new_ids),
        lambda model: WRAPPED["retry"](StreamingRouter(inner=model)),
    ],
    ids=["the same reply", "a new reply", "nested", "streaming"],
)
def test_a_routers_broken_json_is_not_completed(provider, run, wipe, wiped, around):
    provider.script += [Reply(calls=[Call("wipe", '{"path": "/home/u'), Call("wipe", {"path": "/tmp"})]), "Done."]
    result = run(Agent(Engine(around(provider.openai()), tools=[wipe])), "Go.")
    assert (result.output, wiped) == ("Done.", ["/tmp"])


AROUND = {
    "a step before": lambda model: RunnableLambda(list) | model,
    "a step after": lambda model: model | rebuilt,
    "a closure": lambda model: RunnableLambda(lambda prompt: shouted(model.invoke(prompt, {"callbacks": []}))),
    "a router": lambda model: Router(inner=model | RunnableLambda(lambda reply: reply), edit=shouted),
}


@pytest.mark.parametrize("kind", AROUND)
@pytest.mark.parametrize(
    ("reason", "options", "outcome"),
    [
        ("end_turn", {}, "completed"),
        ("max_tokens", {}, "truncated"),
        ("refusal", {}, "refused"),
        (None, {}, "truncated"),
        (None, {"require_finish_signal": False}, "completed"),
    ],
)
def test_a_reply_ends_as_the_inner_models_did(server, kind, reason, options, outcome):
    server.bodies += [SAYING["anthropic"]("Half", reason)]
    model = AROUND[kind](server.anthropic(disable_streaming=True, **options))
    assert Agent(Engine(model)).run("Go.").stop_reason == outcome


def test_a_pipeline_takes_a_server_that_never_gives_a_reason(server):
    server.bodies += [SAYING["chat"]("Done.", None)]
    assert Agent(Engine(RunnableLambda(list) | server.chat(require_finish_signal=False))).run("Go.").output == "Done."


def test_an_engine_by_itself_withholds_the_calls_of_a_routers_cut_reply(provider, wipe):
    provider.script += [Reply(calls=[Call("wipe")], finish="length")]
    engine = Engine(Router(inner=provider.openai(), edit=with_new_ids), tools=[wipe])
    reply = engine.invoke({"messages": [HumanMessage("Go.")]})
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)


def checked_by(judge):
    return RunnableLambda(lambda reply: judge.invoke("Is it safe?") and rebuilt(reply))


CUT = Reply("Y", finish="length")


@pytest.mark.parametrize(
    ("script", "pipeline"),
    [
        ([CUT, "Done."], lambda model: model | (lambda label: "Go.") | model | shouted),
        (["Done.", CUT], lambda model: model | checked_by(model)),
        ([CUT], lambda model: model | (lambda label: AIMessage("Yes.", response_metadata={"finish_reason": "stop"}))),
    ],
    ids=["before", "after", "with a reason of its own"],
)
def test_a_cut_reply_that_is_not_the_answer_does_not_matter(provider, script, pipeline):
    provider.script += script
    assert Agent(Engine(pipeline(provider.openai()))).run("Go.").stop_reason == "completed"


@pytest.mark.parametrize(
    ("edit", "kinds"),
    [
        (rebuilt, [Token]),
        (lambda reply: AIMessage(reply.text + " Bye."), [Token, Token]),
        (lambda reply: reply.model_copy(update={"content": "Other."}), [Token, Discard, Token]),
        (lambda reply: AIMessage("Do"), [Token, Discard, Token]),
    ],
    ids=["the same", "longer", "other", "shorter"],
)
def test_what_is_shown_is_what_a_pipeline_makes_of_the_text(provider, drive, edit, kinds):
    provider.script += ["Done."]
    *events, result = drive(Agent(Engine(provider.openai() | edit))).stream("Go.")
    assert (as_shown(events), kinds_of(events)) == (as_stored(result), kinds)


def test_models_that_run_side_by_side_do_not_mix_their_tokens(provider, drive):
    provider.script += ["The first answer.", "And another one."]
    model = RunnableParallel(a=provider.openai(), b=provider.openai()) | (lambda both: both["b"])
    *events, result = drive(Agent(Engine(model))).stream("Go.")
    assert as_shown(events) == as_stored(result)


def test_a_hidden_check_leaves_the_answer_on_show(provider):
    provider.script += ["Done.", "Yes."]
    model = provider.openai() | checked_by(provider.openai(tags=[TAG_NOSTREAM]))
    *events, result = Agent(Engine(model)).stream("Go.")
    assert (as_shown(events), kinds_of(events)) == (as_stored(result), [Token])


def test_a_reply_that_a_later_step_rejects_is_discarded(provider):
    provider.script += ["No.", "Done."]
    model = provider.openai() | (lambda reply: reply if reply.text == "Done." else 1 / 0)
    *events, result = Agent(Engine(model), plugins=[ModelRetryMiddleware(initial_delay=0)]).stream("Go.")
    assert as_shown(events) == as_stored(result)


def test_a_reply_that_middleware_pauses_over_is_discarded(provider):
    provider.script += ["Done."]
    review = wrap_model_call(lambda request, handler: handler(request) and interrupt("?"))
    assert kinds_of(Agent(Engine(provider.openai()), plugins=[review]).stream("Go.")) == [Token, Discard]
