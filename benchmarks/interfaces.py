"""One user turn through each interface, for schemakit and for a compiled LangGraph graph. Each gives the messages."""

from typing import Any

from benchmarks.workload import LIMIT, LOOP

INTERFACES = ("run", "arun", "stream", ".graph")
MODES = ["messages", "updates", "values"]
"""Those that give what schemakit's events do: tokens, results, and the final state."""


def ours(agent: Any, interface: str, text: str, thread: str | None, config: Any = None) -> Any:
    if interface == "run":
        return agent.run(text, thread=thread, config=config).state.messages
    if interface == "arun":
        return LOOP.run_until_complete(agent.arun(text, thread=thread, config=config)).state.messages
    if interface == "stream":
        *_, result = agent.stream(text, thread=thread, config=config)
        return result.state.messages
    return agent.graph.invoke({"messages": [("user", text)]}, {**(config or {}), **_on(thread)})["messages"]


def theirs(
    graph: Any, interface: str, text: str, thread: str | None, config: Any = None, durability: str = "sync"
) -> Any:
    input, config = {"messages": [("user", text)]}, LIMIT | (config or {}) | _on(thread)
    options = {"durability": durability} if thread else {}
    if interface == "arun":
        return LOOP.run_until_complete(graph.ainvoke(input, config, **options))["messages"]
    if interface == "stream":
        chunks = graph.stream(input, config, stream_mode=MODES, **options)
        return [data for mode, data in chunks if mode == "values"][-1]["messages"]
    return graph.invoke(input, config, **options)["messages"]


def _on(thread: str | None) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread}} if thread else {}
