"""An agent's plugins, checked and sorted by the hooks that they have."""

import inspect
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any

from schemakit.agent.protocol.plans import PlanPlugin
from schemakit.agent.protocol.plugin import Plugin
from schemakit.errors import SchemaError, suggest
from schemakit.schema.compose.merger import relabelled
from schemakit.schema.compose.sources import declarations_of
from schemakit.schema.fields import FieldSpec
from schemakit.schema.markers import Owned
from schemakit.signatures import signature_of


class Hooks:
    """An agent's plugins by hook. It pays only for the hooks that some plugin overrides."""

    def __init__(self, given: Sequence[object] = ()) -> None:
        self.plugins = [plugin for plugin in given if isinstance(plugin, Plugin)]
        self.middleware = [_as_middleware(plugin) for plugin in given if not isinstance(plugin, Plugin)]
        for plugin in self.plugins:
            _check_members(plugin)
        stateful = [type(plugin) for plugin in self.plugins if plugin.State]
        if repeated := [kind.__name__ for kind in stateful if stateful.count(kind) > 1]:
            raise SchemaError(f"{repeated[0]} is listed twice, and both would write the same fields. Keep one.")
        self.instructions = [plugin.instructions for plugin in self.plugins if plugin.instructions]
        self.last_request = "\n\n".join(plugin.last_request for plugin in self.plugins if plugin.last_request)
        self.before_model = self._having("before_model")
        self.after_model = self._having("after_model")
        self.allows = self._having("allows")
        self.before_tool = self._having("before_tool")
        self.before_write = self._having("before_write")
        self.time_limit = self._having("time_limit")
        self.charge = self._having("charge")
        self.limit = self._having("limit")

    def fields(self) -> Iterator[tuple[type, list[FieldSpec]]]:
        """Each plugin's `State`, with its fields marked as the plugin's own."""
        for plugin in (plugin for plugin in self.plugins if plugin.State):
            owner = owner_of(plugin)
            specs = [spec for spec in declarations_of(plugin.State) if not spec.owner]
            if required := [spec.name for spec in specs if spec.required and not spec.live]:
                raise SchemaError(f"{required[0]!r} in the State of {owner} needs a default, since no input sets it.")
            yield plugin.State, [relabelled(spec, owner, add=[] if spec.live else [Owned(owner)]) for spec in specs]

    def _having(self, hook: str) -> list[Plugin]:
        """An option may share a hook's name, as in `self.limit = 3`, and is no hook."""
        default = getattr(Plugin, hook)
        members = [(plugin, getattr(plugin, hook)) for plugin in self.plugins]
        return [plugin for plugin, each in members if callable(each) and getattr(each, "__func__", None) is not default]


def owner_of(plugin: Plugin) -> str:
    return f"plugin {type(plugin).__name__}"


def _as_middleware(thing: object) -> Any:
    if not any(base.__name__ == "AgentMiddleware" for base in type(thing).__mro__):
        advice = f"Did you mean {thing.__name__}()?" if isinstance(thing, type) else "Subclass schemakit.Plugin."
        raise SchemaError(f"{thing!r} is neither a plugin nor LangChain middleware. {advice}")
    return thing


def _check_members(plugin: Plugin) -> None:
    """A misspelt hook would never be called, and a guard that is never called guards nothing."""
    kind = type(plugin)
    protocol = PlanPlugin if isinstance(plugin, PlanPlugin) else Plugin
    known = [name for name in dir(protocol) if not name.startswith("_")]
    for name in (name for name in dir(kind) if not name.startswith("_")):
        member, default = getattr(kind, name, None), getattr(protocol, name, None)
        if name not in known:
            if advice := _advice_on_stray(name, member, known):
                raise SchemaError(f"{kind.__name__}.{name} is not a hook, so it would never be used. {advice}")
        elif inspect.isfunction(default) and member is not default and callable(member):
            expected = list(signature_of(default).parameters)
            try:
                signature_of(getattr(plugin, name)).bind(*expected[1:])
            except TypeError:
                raise SchemaError(f"{kind.__name__}.{name} must take ({', '.join(expected)}).") from None
    if not callable(plugin.check) or inspect.iscoroutinefunction(plugin.check):
        raise SchemaError(f"{kind.__name__}.check runs when the agent is built, so it must be a plain method.")
    if not isinstance(plugin.instructions, str):
        raise SchemaError(f"{kind.__name__}.instructions is added to the system prompt, so it must be a str.")
    if not isinstance(plugin.last_request, str):
        raise SchemaError(f"{kind.__name__}.last_request is said to the model, so it must be a str.")


def _advice_on_stray(name: str, member: object, known: Sequence[str]) -> str | None:
    """None for what is plainly the plugin's own: a helper or an option."""
    if not callable(member):
        return suggest(name, known) if get_close_matches(name, ["instructions"], cutoff=0.85) else None
    if hasattr(PlanPlugin, name):
        return "Subclass schemakit.planning.PlanPlugin."
    if name.startswith(("before_", "after_", "on_", "wrap_")) or get_close_matches(name, known, cutoff=0.8):
        return f"{suggest(name, known)} A helper's name starts with an underscore."
    return None
