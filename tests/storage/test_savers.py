"""Savers that are passed in."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.postgres.shallow import ShallowPostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from schemakit import Key, LLMState
from schemakit.plugins import Keys
from schemakit.testing import call
from tests.storage.support import agent_with, ask, on, plain_saver, raw_bytes, said, sql, yes_to


class Topic(LLMState):
    topic: Annotated[str, Key]


def lead(checkpointer):
    options = {"subagents": [agent_with(name="child", state=Topic)], "plugins": [Keys()], "checkpointer": checkpointer}
    return agent_with(call("child", task="confidential", topic="k"), call("ask"), tools=[ask], **options)


def two_turns(agent):
    for turn in ("one", "two"):
        agent.resume("t", yes_to(agent.run(turn, thread="t")))


def assert_has_both_turns(agent, thread="t"):
    assert said(agent.get_state(thread)) == ["one", "two"]
    assert said(agent.get_state(thread, child="child", key="k")) == ["confidential"] * 2


def test_an_async_saver_serves_both_kinds_of_caller_and_locks_its_threads(database):
    def intrude() -> str:
        """Run on the same thread."""
        with agent_with(checkpointer=database) as other, ThreadPoolExecutor() as pool:
            return type(pool.submit(other.run, "two", thread="busy").exception()).__name__

    async def main():
        async with (AsyncPostgresSaver if "://" in database else AsyncSqliteSaver).from_conn_string(database) as saver:
            await saver.setup()
            async with lead(saver) as agent:
                await agent.aresume("t", yes_to(await agent.arun("one", thread="t")))
                await asyncio.to_thread(lambda: agent.resume("t", yes_to(agent.run("two", thread="t"))))
            with pytest.raises(asyncio.InvalidStateError):
                lead(saver).run("this would block the loop", thread="t")
            return await agent_with(call("intrude"), tools=[intrude], checkpointer=saver).arun("one", thread="busy")

    assert said(asyncio.run(main()).state, "tool") == ["ThreadBusy"]
    with lead(database) as agent:
        assert_has_both_turns(agent)


class Cipher:
    aes = AESGCM(bytes(32))

    def encrypt(self, plaintext):
        nonce = os.urandom(12)
        return "aes", nonce + self.aes.encrypt(nonce, plaintext, None)

    def decrypt(self, name, ciphertext):
        return self.aes.decrypt(ciphertext[:12], ciphertext[12:], None)


def test_an_encrypting_serializer_covers_the_state_and_the_pauses(database, drive):
    with plain_saver(database) as saver:
        saver.serde = EncryptedSerializer(Cipher())
        two_turns(agent := drive(lead(saver)))
        assert_has_both_turns(agent)
        assert [text for text in (b"confidential", b"Go on?") if text in raw_bytes(database)] == []


def test_a_saver_with_whole_numbers_for_versions_works():
    class Counting(InMemorySaver):
        get_next_version = BaseCheckpointSaver.get_next_version

    two_turns(agent := lead(Counting()))
    assert_has_both_turns(agent)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_saver_that_keeps_only_the_latest_checkpoint_works(postgres_url):
    with ShallowPostgresSaver.from_conn_string(postgres_url) as saver:
        saver.setup()
        two_turns(agent := lead(saver))
        assert_has_both_turns(agent)


def test_a_copy_of_a_threads_rows_is_a_thread_of_its_own(tmp_path, drive):
    with plain_saver(tmp_path / "t.db") as saver:

        def copy_thread(source, target):
            for saved in list(saver.list(on(source))):
                parent = (saved.parent_config or saved.config | on(source, checkpoint_id=None))["configurable"]
                where = on(
                    target,
                    checkpoint_ns=saved.config["configurable"]["checkpoint_ns"],
                    checkpoint_id=parent["checkpoint_id"],
                )
                saver.put(where, saved.checkpoint, saved.metadata, {})

        saver.copy_thread = copy_thread
        two_turns(agent := lead(saver))
        drive(agent.graph.checkpointer).copy_thread("t", "copy")
        agent.delete_thread("t")
        assert sql(tmp_path / "t.db", "SELECT DISTINCT thread_id FROM checkpoints") == [("copy",)]
        assert_has_both_turns(agent, "copy")
