"""A support desk as a web service: two agents, refunds that wait for approval, and threads that can be operated.

    python docs/examples/support_desk.py [--db desk.db] [--port 8000]    # or: make desk
    curl -N localhost:8000/users/ann/threads/1/messages --json '{"text": "Please refund 19.99"}'

It needs FastAPI and uvicorn, and no API key. /docs lists the routes. It has no login, so it listens on loopback only.
"""

import argparse
import asyncio
import json
import re
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import Body, Depends, FastAPI, HTTPException, Query
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage
from langgraph.config import get_store
from langgraph.store.sqlite import SqliteStore
from pydantic import Field

from schemakit import Agent, Engine, LLMState, MultiAgent, StoredStateError, ThreadBusy, UpdateError
from schemakit.plugins import Approval
from schemakit.serving import Run, Runs
from schemakit.testing import ScriptedModel, call


class Chat(LLMState):
    user: str


def remember(fact: str, state: Chat) -> str:
    """Keep a fact about the user for later conversations."""
    source = next(message for message in reversed(state.messages) if message.type == "human")
    get_store().put(("facts", state.user), source.id, {"fact": fact})  # Erasing that message erases the fact.
    return "I will remember that."


def recall(state: Chat) -> str:
    """List what is known about the user."""
    return "; ".join(item.value["fact"] for item in get_store().search(("facts", state.user))) or "Nothing yet."


async def track_parcel() -> str:
    """Ask the carrier, who is slow, where the user's parcel is."""
    await asyncio.sleep(1)
    return "Your parcel arrives today."


def refund(euros: Annotated[float, Field(gt=0, le=500)]) -> str:
    """Refund the user."""
    return f"Refunded {euros:.2f} euros."


def by_rules(rules: dict[str, Any]) -> ScriptedModel:
    """Stands in for a language model: it passes on a tool's result, or else follows the first rule that matches."""

    def reply(prompt: list[BaseMessage]) -> Any:
        if prompt[-1].type == "tool" and not prompt[-1].name.startswith("transfer_to_"):
            return prompt[-1].text
        text = next(message.text for message in reversed(prompt) if message.type == "human")
        return next(act(match) for pattern, act in rules.items() if (match := re.search(pattern, text, re.IGNORECASE)))

    return ScriptedModel(reply)


TRIAGE = {
    r"refund": lambda _: call("transfer_to_billing"),
    r"remember (.+)": lambda match: call("remember", fact=match[1]),
    r"about me": lambda _: call("recall"),
    r"parcel": lambda _: call("track_parcel"),
    r"": lambda _: "I can track a parcel, arrange a refund, or remember something.",
}
BILLING = {
    r"\d+(\.\d+)?": lambda match: call("refund", euros=float(match[0])),
    r"refund": lambda _: "How much should I refund?",
    r"": lambda _: call("transfer_to_triage"),
}
triage = Agent(Engine(by_rules(TRIAGE), tools=[remember, recall, track_parcel]), name="triage", state=Chat)
billing = Agent(Engine(by_rules(BILLING), tools=[refund]), name="billing", plugins=[Approval(["refund"])])


def thread_id(user: str, chat: str) -> str:
    return f"{user}/{chat}"


Thread = Annotated[str, Depends(thread_id)]
Text = Annotated[str, Body(embed=True, min_length=1)]


def server_sent(run: Run) -> StreamingResponse:
    events = (f"data: {json.dumps(event.to_dict())}\n\n" async for event in run)
    return StreamingResponse(events, media_type="text/event-stream")


def create_app(desk: MultiAgent) -> FastAPI:
    runs = Runs(desk)

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with desk, runs:
            for killed in await desk.threads.alist(status="unfinished", limit=None):
                runs.start(thread=killed.thread)
            yield

    app = FastAPI(title="Support desk", lifespan=lifespan)
    for kind, status in {StoredStateError: 404, ThreadBusy: 409, UpdateError: 422}.items():
        app.add_exception_handler(kind, lambda _, error, status=status: JSONResponse({"detail": str(error)}, status))

    @app.post("/users/{user}/threads/{chat}/messages")
    async def send(user: str, thread: Thread, text: Text):
        """A message in mid-run waits for its turn. One that finds a refund waiting withdraws it."""
        config = {"metadata": {"user": user}}
        return server_sent(runs.start({"user": user, "messages": [text]}, thread=thread, config=config))

    @app.get("/users/{user}/threads/{chat}/events")
    async def reconnect(thread: Thread):
        if not (under_way := runs.on(thread)):
            raise HTTPException(404, "No run is under way. Read the thread.")
        return server_sent(under_way[0])

    @app.get("/users/{user}/threads/{chat}")
    async def read(thread: Thread):
        state = await desk.aget_state(thread)
        said = [message for message in state.messages if message.type != "tool" and message.text]
        return {"agent": state.active_agent, "messages": [{"id": m.id, "role": m.type, "text": m.text} for m in said]}

    @app.put("/users/{user}/threads/{chat}/messages/{id}")
    async def edit(thread: Thread, id: str, text: Annotated[str | None, Body(embed=True, min_length=1)] = None):
        """Answer a message again, with new text if there is any, in place of all that followed it."""
        if runs.on(thread):
            raise HTTPException(409, "A run is under way. Wait for its answer.")
        messages, agent = (await desk.aget_state(thread)).messages, triage.name
        for at, message in enumerate(messages):
            if message.id == id and message.type == "human":
                edits = [HumanMessage(text or message.text, id=id), *(RemoveMessage(m.id) for m in messages[at + 1 :])]
                return server_sent(runs.start({"messages": edits, "active_agent": agent}, thread=thread))
            agent = message.name if message.type == "ai" else agent
        raise HTTPException(404, "The thread has no such message of the user's.")

    @app.delete("/users/{user}/threads/{chat}/messages/{id}", status_code=204)
    async def erase(user: str, thread: Thread, id: str):
        """Erase a message with the replies and the fact that came of it, and drop the thread's history."""
        doomed, turn = [], None
        for message in (await desk.aget_state(thread)).messages:
            turn = message.id if message.type == "human" else turn
            doomed += [RemoveMessage(message.id)] if turn == id else []
        await desk.aupdate_state(thread, {"messages": doomed})
        await asyncio.to_thread(desk.store.delete, ("facts", user), id)
        await desk.threads.acompact(thread)

    @app.get("/users/{user}/threads")
    async def threads(user: str, before: datetime | None = None):
        return await desk.threads.alist(metadata={"user": user}, before=before)

    @app.get("/approvals")
    async def approvals():
        paused = [each.thread for each in await desk.threads.alist(status="paused", limit=None)]
        return [{"thread": t, "id": pause.id, **pause.value} for t in paused for pause in await desk.apending(t)]

    @app.post("/users/{user}/threads/{chat}/approvals/{id}")
    async def decide(thread: Thread, id: str, type: Annotated[Literal["approve", "reject"], Body(embed=True)]):
        return (await runs.start(thread=thread, answers={id: {"type": type}}).result()).to_dict()

    @app.delete("/threads")
    async def expire(idle_days: Annotated[float, Query(ge=0, le=36500)]):
        return await desk.threads.aexpire(before=datetime.now(UTC) - timedelta(days=idle_days))

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--db", default="desk.db", help="the SQLite file for threads and facts")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    with SqliteStore.from_conn_string(options.db) as store:
        team = MultiAgent([triage, billing], mode="handoff", state=Chat, checkpointer=options.db, store=store)
        uvicorn.run(create_app(team), host="127.0.0.1", port=options.port)
