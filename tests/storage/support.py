"""What the storage tests share."""

import base64
import multiprocessing
import os
import random
import signal
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import interrupt

from schemakit import Agent, Engine
from schemakit.testing import ScriptedModel

FORK = multiprocessing.get_context("fork")
TABLES = ("checkpoints", "checkpoint_blobs", "checkpoint_writes")


def agent_with(*calls, tools=(), **options):
    """An agent that answers each message by making these calls at once, and then saying "done"."""

    def reply(prompt):
        return list(calls) if calls and prompt[-1].type == "human" else "done"

    return Agent(Engine(ScriptedModel(reply), tools=list(tools)), **options)


def ask() -> str:
    """Ask the user."""
    return interrupt("Go on?")


def yes_to(result):
    return {pause.id: "yes" for pause in result.pending}


def on(thread, **more):
    return {"configurable": {"thread_id": thread, **more}}


def said(state, kind="human"):
    return [message.content for message in state.messages if message.type == kind]


def noise(seed):
    """A kilobyte of text that does not compress."""
    return base64.b64encode(random.Random(seed).randbytes(768)).decode()


def sql(database, statement, *values):
    if "://" in str(database):
        import psycopg

        with psycopg.connect(database, autocommit=True) as connection:
            cursor = connection.execute(statement.replace("?", "%s"), values or None)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def raw_bytes(database):
    """Everything that a database holds. For SQLite that is its files, with their free pages."""
    if "://" not in str(database):
        return b"".join(file.read_bytes() for file in map(Path, (database, f"{database}-wal")) if file.exists())
    rows = [row for table in TABLES for row in sql(database, f"SELECT * FROM {table} ORDER BY 1, 2, 3, 4, 5")]
    return b"".join(cell if isinstance(cell, bytes) else str(cell).encode() for row in rows for cell in row)


@contextmanager
def plain_saver(database):
    """LangGraph's own saver on the database."""
    if "://" not in str(database):
        with SqliteSaver.from_conn_string(str(database)) as saver:
            yield saver
        return
    from langgraph.checkpoint.postgres import PostgresSaver

    with PostgresSaver.from_conn_string(database) as saver:
        saver.setup()
        yield saver


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_code_of(work):
    """Run a function in a process of its own."""
    process = FORK.Process(target=work, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode
