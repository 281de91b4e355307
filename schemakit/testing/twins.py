"""An agent's twin: the same state, plugins and children, with nothing in it that reaches outside the process."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from schemakit.agent.base import BaseAgent
from schemakit.agent.protocol.plugin import Plugin
from schemakit.engine.engine import Engine, Inherit
from schemakit.engine.providers.clients import layers_of, name_of_model
from schemakit.engine.tools.sources import as_tool
from schemakit.testing.fakes import ANSWER, Stubs
from schemakit.testing.scripted_model import ScriptedModel

FAKE = "schemakit_fake"
"""In the metadata of each model of a twin."""

Voice = Callable[[list[BaseMessage], list[str]], Any]
"""Gives the reply to a prompt, with these tools on offer."""


class Twins:
    """A maker of agents' twins. `play` speaks for each agent's own model, and `answer` for any other engine."""

    def __init__(self, stubs: Stubs, play: Voice, answer: Callable[[Engine[Any]], Voice]) -> None:
        self.stubs, self.play, self.answer = stubs, play, answer

    def of(self, agent: BaseAgent[Any, Any], saver: Any = None, above: Mapping[str, str] | None = None) -> Any:
        """`above` has the names of the models that the agent can inherit. A fake keeps the name, and so the price."""
        names = dict(above or {})
        for key, engine in agent.engines.items():
            inherited = isinstance(engine.model, Inherit)
            names[key] = names.get(engine.model.name, "scripted") if inherited else _name_of(engine.model)
        twin: Any = copy(agent)
        twin.engines = {
            key: self.stubs.engine(
                each, _fake(self.play if key == agent.main_engine else self.answer(each), names[key])
            )
            for key, each in agent.engines.items()
        }
        plugins = [self._harmless(plugin) for plugin in agent.plugins]
        if agent.main_engine:
            twin.engine, names["main"] = twin.engines[agent.main_engine], names[agent.main_engine]
        if agent.hooks.middleware:
            from schemakit.testing.shield import Shield

            plugins.append(Shield(twin.engine.model, self.stubs))
        twin.children = [self.of(child, None, names) for child in agent.children]
        return twin.with_options(plugins=plugins, checkpointer=saver)

    def _harmless(self, thing: Any, depth: int = 5) -> Any:
        """The thing with fakes for the models and tools that it holds. One that holds none is returned as it is."""
        if isinstance(thing, BaseTool):
            return self.stubs.tool(as_tool(thing)).target
        if isinstance(thing, Engine):
            return self.stubs.engine(thing, _fake(self.answer(thing), _name_of(thing.model)))
        if isinstance(thing, BaseAgent):
            return self.of(thing)
        if isinstance(layers_of(thing)[0], BaseLanguageModel):
            return _fake(lambda prompt, offered: ANSWER, _name_of(thing))
        if depth and type(thing) in (list, tuple, dict):
            parts = thing if isinstance(thing, dict) else dict(enumerate(thing))
            safe = {key: self._harmless(part, depth - 1) for key, part in parts.items()}
            if any(safe[key] is not parts[key] for key in parts):
                return safe if isinstance(thing, dict) else type(thing)(safe.values())
        elif depth and (isinstance(thing, Plugin) or hasattr(thing, "wrap_tool_call")):
            return self._harmless_plugin(thing, depth - 1)
        return thing

    def _harmless_plugin(self, plugin: Any, depth: int) -> Any:
        held = {name: value for kind in type(plugin).__mro__[::-1] for name, value in vars(kind).items()} | vars(plugin)
        safe = {name: self._harmless(value, depth) for name, value in held.items() if not name.startswith("__")}
        changed = {name: value for name, value in safe.items() if value is not held[name]}
        if changed:
            plugin = copy(plugin)
            vars(plugin).update(changed)
        return plugin


def _fake(voice: Voice, name: str) -> ScriptedModel:
    def reply(prompt: list[BaseMessage]) -> Any:
        model.prompts.clear()
        return voice(prompt, model.offered.pop())

    model = ScriptedModel(reply, model_name=name, metadata={FAKE: True})
    return model


def _name_of(model: Any) -> str:
    return name_of_model(layers_of(model)[0], "scripted")
