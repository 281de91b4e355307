"""LangGraph's builder and compiled graph, with the hooks that schemakit's subclasses fill."""

from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph._internal import _constants as keys
from langgraph._internal._config import ensure_config
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.graph.state import CompiledStateGraph, StateGraph
from langgraph.types import StateSnapshot, StateUpdate

from schemakit.graph.upstream.config import Surroundings, configured, with_saver, without_task_ids
from schemakit.graph.upstream.nodes import Nodes
from schemakit.graph.upstream.writes import Write, is_from_input
from schemakit.modes import ASYNC, SYNC, Mode, drive


class Builder(StateGraph[Any, Any, Any, Any]):
    """LangGraph's builder, which asks `channels_for` what channels a schema has."""

    def channels_for(self, schema: type) -> dict[str, Any] | None:
        raise NotImplementedError

    def _add_schema(self, schema: type, /, allow_managed: bool = True) -> None:
        if (channels := self.channels_for(schema)) is None:
            return super()._add_schema(schema, allow_managed=allow_managed)
        self.schemas[schema] = channels
        return self.channels.update(channels)


class Compiled(CompiledStateGraph[Any, Any, Any, Any]):
    """LangGraph's compiled graph. A subclass amends its snapshots, and wraps whichever saver and cache a run uses."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.nodes = Nodes(self.nodes)

    @classmethod
    def like(cls, graph: CompiledStateGraph[Any, Any, Any, Any], **changes: Any) -> Self:
        derived = ("__orig_class__", "_output_mapper", "_state_mapper", "_serde_allowlist")
        kept = {key: value for key, value in vars(graph).items() if key not in derived}
        return cls(auto_validate=False, **kept | changes)

    def saver_for(self, saver: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    def cache_for(self, cache: Any, config: RunnableConfig) -> Any:
        raise NotImplementedError

    async def amended(
        self, mode: Mode, snapshot: StateSnapshot, saved: CheckpointTuple, saver: Any, recurse: bool, live: bool
    ) -> StateSnapshot:
        raise NotImplementedError

    surroundings, with_saver = Surroundings, staticmethod(with_saver)

    def merged(self, config: RunnableConfig | None) -> RunnableConfig:
        """A call's config, with the graph's own and that of the task which makes the call."""
        return ensure_config(self.config, config)

    def given_saver(self, config: RunnableConfig) -> Any:
        return super()._resolve_checkpointer(config)

    @staticmethod
    def is_input(update: StateUpdate) -> bool:
        return update.as_node == keys.INPUT

    @staticmethod
    def with_input(saved: CheckpointTuple, write: Write) -> tuple[list[Write], str]:
        """The writes and task id that add a write to a checkpoint's waiting input. Savers know each by its position."""
        return [*(each[1:] for each in saved.pending_writes or () if is_from_input(each)), write], keys.NULL_TASK_ID

    def reads_as_own(self, namespace: str) -> bool:
        """Whether LangGraph reads a namespace with this graph's channels, since it names no subgraph that it knows."""
        return not any(self.get_subgraphs(namespace=without_task_ids(namespace), recurse=True))

    def _own_checkpoint_config(self, config: RunnableConfig) -> RunnableConfig:
        """Savers give back the config that named a checkpoint, and the way to its ancestors needs the namespace."""
        where = config.get("configurable", {})
        is_partial = where.get("checkpoint_id") and "checkpoint_ns" not in where
        return super()._own_checkpoint_config(configured(config, {"checkpoint_ns": ""}) if is_partial else config)

    def _resolve_checkpointer(self, config: RunnableConfig) -> Any:
        return self.saver_for(self.given_saver(config), config)

    def _defaults(self, config: RunnableConfig, **options: Any) -> Any:
        *before, cache, durability = super()._defaults(config, **options)
        return (*before, cache and self.cache_for(cache, config), durability)

    def past_snapshot(self, saved: CheckpointTuple, saver: object) -> StateSnapshot:
        """One snapshot as `get_state_history` makes it, which takes no I/O."""
        return self._prepare_state_snapshot(saved.config, saved, saver=saver)

    def _prepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = super()._prepare_state_snapshot(config, saved, **options)
        return drive(self.amended(SYNC, snapshot, saved, *_asked(**options)))

    async def _aprepare_state_snapshot(self, config: RunnableConfig, saved: Any, **options: Any) -> StateSnapshot:
        snapshot = await super()._aprepare_state_snapshot(config, saved, **options)
        return await self.amended(ASYNC, snapshot, saved, *_asked(**options))


def _asked(saver: Any, recurse: bool = False, live: bool = False, **_: object) -> tuple[Any, bool, bool]:
    return saver, recurse, live
