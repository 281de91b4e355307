"""Reading the namespace of a child that the graph does not know, such as one that a tool invokes."""

from contextlib import suppress
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple

from schemakit.errors import StoredStateError
from schemakit.graph.checkpoints.saver import ThreadSaver
from schemakit.modes import Mode
from schemakit.storage.format.metadata import unmarked
from schemakit.storage.format.records import STATE, RecordReader, listed
from schemakit.storage.format.values import loaded_value


class StrangerSaver(ThreadSaver):
    """A reader that gives, as LangGraph does, those of the child's fields that the graph has too."""

    async def on_get_tuple(self, mode: Mode, config: RunnableConfig) -> CheckpointTuple | None:
        saved = await self.forward(mode, "get_tuple", config)
        return saved and await self._in_common(mode, RecordReader(self.storage), saved)

    async def on_list(self, mode: Mode, config: RunnableConfig, **options: Any) -> list[CheckpointTuple]:
        reader = RecordReader(self.storage, found := await listed(mode, self.storage, config, **options))
        return [await self._in_common(mode, reader, saved) for saved in found]

    async def _in_common(self, mode: Mode, reader: RecordReader, saved: CheckpointTuple) -> CheckpointTuple:
        layout, link, values = self.codec.definition.layout, await reader.link(mode, saved), {}
        for name, item in (link.plain if link else saved.checkpoint["channel_values"]).items():
            if name in layout.held:
                with suppress(StoredStateError):  # The child's field of that name has another type.
                    values[name] = loaded_value(layout, name, item, migrated=False) if link else item
        checkpoint: Any = {**saved.checkpoint, "channel_values": {STATE: values}}
        return saved._replace(checkpoint=checkpoint, metadata=unmarked(saved.metadata), pending_writes=[])
