"""`prune`: expiring or compacting the threads that have been idle since some time."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from schemakit.cli.database import read_only, without_password
from schemakit.cli.targets import BadInput
from schemakit.cli.terminal import Screen, counted, one_line
from schemakit.errors import StoredStateError, ThreadBusy
from schemakit.graph import Filters, Threads, compact_thread, expire_thread, is_idle, matching
from schemakit.modes import SYNC, drive


@dataclass
class Pruning:
    """What `prune` is to do, and then what it has done."""

    action: Literal["expire", "compact"]
    before: datetime
    threads: list[str]
    """Oldest first."""
    deleted: bool = False
    skipped: list[str] = field(default_factory=list)
    """Those that were running, or have changed since they were found."""
    failed: dict[str, str] = field(default_factory=dict)


def idle_threads(db: str, before: datetime) -> list[str]:
    with read_only(db) as catalog:
        found = drive(matching(SYNC, catalog, Filters(before=before).search))
        return [thread for thread in reversed(found) if drive(is_idle(SYNC, catalog, thread, before))]


def carry_out(db: str, plan: Pruning, screen: Screen) -> Pruning:
    done = Pruning(plan.action, plan.before, [], deleted=True)
    prune = compact_thread if plan.action == "compact" else expire_thread
    try:
        with Threads(db) as threads:
            for thread in screen.progress(plan.threads, plan.action):
                try:
                    is_pruned = drive(prune(SYNC, threads.store, thread, plan.before))
                    (done.threads if is_pruned else done.skipped).append(thread)
                except ThreadBusy:
                    done.skipped.append(thread)
                except StoredStateError as error:
                    done.failed[thread] = str(error)
            drive(drive(threads.store.catalog(SYNC)).scrub(SYNC))
    except Exception as error:
        problem = f"prune stopped after {counted(len(done.threads), 'thread')}: {type(error).__name__}: {error}"
        raise BadInput(without_password(problem, db)) from None
    return done


def print_pruning(screen: Screen, pruning: Pruning) -> None:
    which = f"{counted(len(pruning.threads), 'thread')} last written before {pruning.before:%Y-%m-%d %H:%M:%S %Z}"
    if not pruning.deleted:
        if pruning.threads:
            screen.table("Idle threads", ("thread",), [(thread,) for thread in pruning.threads])
        return screen.line(f"Would {pruning.action} {which}. Nothing was changed; add --delete to do it.")
    screen.line(f"{'Compacted' if pruning.action == 'compact' else 'Expired'} {which}.")
    if pruning.skipped:
        screen.line(f"Left {counted(len(pruning.skipped), 'thread')} in use.", "yellow")
    for thread, error in pruning.failed.items():
        screen.line(one_line(f"Left {thread}: {error}"), "red")
    return None
