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
from schemakit.engine.providers.clients import address_of, layers_of, name_of_model, provider_of
from schemakit.engine.tools.sources import as_tool
from schemakit.testing.fakes import ANSWER, Stubs
from schemakit.testing.scripted_model import ScriptedModel
from schemakit.testing.stray_writes import StrayWrites

FAKE = "schemakit_fake"
"""In the metadata of each model of a twin."""

Voice = Callable[[list[BaseMessage], list[str]], Any]
"""Gives the reply to a prompt, with these tools on offer."""


class Twins:
    """A maker of agents' twins. `play` speaks for each agent's own model, and `answer` for any other engine."""

    def __init__(
        self, stubs: Stubs, play: Voice, answer: Callable[[Engine[Any]], Voice], report: Callable[[str], None]
    ) -> None:
        self.stubs, self.play, self.answer, self.report = stubs, play, answer, report

    def of(
        self,
        agent: BaseAgent[Any, Any],
        saver: Any = None,
        above: Mapping[str, object] | None = None,
        wrapped: bool = False,
    ) -> Any:
        """`above` has the models that the agent can inherit. It is `wrapped` if its team has middleware."""
        models = dict(above or {})
        for key, engine in agent.engines.items():
            models[key] = models.get(engine.model.name) if isinstance(engine.model, Inherit) else engine.model
        twin: Any = copy(agent)
        twin.engines = {
            key: self.stubs.engine(
                each, _fake(self.play if key == agent.main_engine else self.answer(each), models[key])
            )
            for key, each in agent.engines.items()
        }
        plugins = [StrayWrites(self.report), *map(self._harmless, agent.plugins)]
        if agent.main_engine:
            twin.engine, models["main"] = twin.engines[agent.main_engine], models[agent.main_engine]
        if agent.main_engine and (wrapped or agent.hooks.middleware):
            from schemakit.testing.shield import Shield

            plugins.append(Shield(twin.engine.model, self.stubs))
        wraps = not agent.main_engine and bool(agent.hooks.middleware)
        twin.children = [self.of(child, None, models, wraps) for child in agent.children]
        return twin.with_options(plugins=plugins, checkpointer=saver)

    def _harmless(self, thing: Any, depth: int = 5) -> Any:
        """The thing with fakes for the models and tools that it holds. One that holds none is returned as it is."""
        if isinstance(thing, BaseTool):
            return self.stubs.tool(as_tool(thing)).target
        if isinstance(thing, Engine):
            return self.stubs.engine(thing, _fake(self.answer(thing), thing.model))
        if isinstance(thing, BaseAgent):
            return self.of(thing)
        if isinstance(layers_of(thing)[0], BaseLanguageModel):
            return _fake(lambda prompt, offered: ANSWER, thing)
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


def _fake(voice: Voice, real: object) -> ScriptedModel:
    """It keeps the name and the provider of the real model, and so its price."""

    def reply(prompt: list[BaseMessage]) -> Any:
        model.prompts.clear()
        return voice(prompt, model.offered.pop())

    client = layers_of(real)[0]
    about = {"ls_provider": provider_of(client), "base_url": address_of(client)} if client else {}
    model = ScriptedModel(reply, model_name=name_of_model(client, "scripted"), metadata={FAKE: True, **about})
    return model
