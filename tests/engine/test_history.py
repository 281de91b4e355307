from hypothesis import given, settings, strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage, convert_to_openai_messages

from schemakit.engine.providers.history import History, sendable
from tests.providers.mock import openai_problems

ids = st.sampled_from(["a", "b", "c", "a.b", "", "x" * 50])
names = st.sampled_from(["look", "look up", "n" * 50])
texts = st.sampled_from(["", " ", "Hi", [{"type": "text", "text": ""}], [{"type": "text", "text": "Hi"}, " "]])
calls = st.fixed_dictionaries({"name": names, "args": st.just({}), "id": ids | st.none()})
malformed = st.fixed_dictionaries({"name": names | st.none(), "args": st.just("{"), "id": ids | st.none()})


def reply(content, good, bad):
    return AIMessage(content, tool_calls=good, invalid_tool_calls=bad)


def exchange(call_id):
    asked = reply("", [{"name": "look", "args": {}, "id": call_id}], [])
    return [asked, ToolMessage("found", tool_call_id=call_id, name="look")]


messages = st.one_of(
    st.builds(HumanMessage, texts, name=st.none() | names),
    st.builds(SystemMessage, texts),
    st.builds(reply, texts, st.lists(calls, max_size=3), st.lists(malformed, max_size=1)),
    st.builds(ToolMessage, texts, tool_call_id=ids, name=st.none() | names),
)
threads = st.lists(messages.map(lambda one: [one]) | ids.map(exchange), max_size=10).map(
    lambda groups: [message for group in groups for message in group]
)


@settings(max_examples=150)
@given(threads)
def test_any_thread_is_made_sendable_and_left_as_it_was(thread):
    before = [message.model_copy(deep=True) for message in thread]
    prompt = sendable(thread)
    assert openai_problems({"messages": convert_to_openai_messages(prompt, text_format="block")}) == []
    assert thread == before
    assert sendable(prompt) == prompt


@settings(max_examples=100)
@given(threads, st.lists(st.integers(0, 20), max_size=8))
def test_a_history_that_is_kept_agrees_with_a_fresh_one(thread, lengths):
    history = History()
    for length in [*range(len(thread) + 1), *lengths]:
        assert history.sendable(thread[:length]) == sendable(thread[:length])


@settings(max_examples=100)
@given(threads, threads)
def test_what_was_sent_is_the_start_of_every_later_prompt(thread, later):
    sent = sendable(thread)
    assert sendable([*thread, AIMessage("A reply."), *later])[: len(sent)] == sent


def test_a_sound_thread_is_sent_as_the_same_objects():
    thinking = AIMessage([{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": "Hi"}])
    thread = [HumanMessage("Hi"), *exchange("a"), thinking, HumanMessage("More")]
    assert list(map(id, sendable(thread))) == list(map(id, thread))


def test_a_turn_reads_no_message_of_an_earlier_exchange():
    reads = []

    class Watched(HumanMessage):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    history, thread = History(), [Watched("Hi"), *exchange("a")]
    history.sendable(thread)
    reads.clear()
    history.sendable([*thread, *exchange("b")])
    assert reads == []
