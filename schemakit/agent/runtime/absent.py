"""Threads that wait in a child that the agent no longer has."""

from schemakit.agent.build.assembly import Assembly
from schemakit.agent.runtime.pauses import asker_of
from schemakit.engine.providers.replies import open_calls
from schemakit.errors import StoredStateError
from schemakit.graph import Opened


def refuse_absent_children(assembly: Assembly, opened: Opened, depth: int) -> None:
    """A resume would drop such a child's work and its answer. `depth` is the length of the agent's own path."""
    paths = [asker_of(pause, assembly.name)["path"] for pause in opened.pauses]
    asking = {path[depth].partition(":")[0] for path in paths if len(path) > depth} - assembly.entries.keys()
    if asking:  # A tool may also run an agent by itself, which is no child.
        calls = open_calls(opened.values.get("messages", []))
        for name in sorted(asking & {*(call["name"] for call in calls), *opened.values.get("team_round", ())}):
            raise absent_child(assembly, name)


def absent_child(parent: Assembly, name: str) -> StoredStateError:
    return StoredStateError(
        f"the thread is paused in {name!r}, which {parent.name!r} no longer has. "
        "Keep an agent of that name until such threads have finished, or give the thread new input."
    )
