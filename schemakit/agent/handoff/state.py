"""The one state that the agents of a hand-off share."""

from collections.abc import Sequence
from inspect import getattr_static, isfunction
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict

from schemakit.agent.agent import Agent
from schemakit.agent.build.children import fields_for_parent
from schemakit.agent.build.schema import with_open_outputs
from schemakit.agent.build.state import TeamState
from schemakit.engine.usage import Usage
from schemakit.errors import SchemaError, suggest
from schemakit.schema.compose.composer import SchemaComposer, output_field
from schemakit.schema.compose.sources import declaration, declarations_of
from schemakit.schema.markers import PerRun, Private
from schemakit.schema.state import ByRuntime, StateSchema, layout_of

if TYPE_CHECKING:
    from schemakit.agent.middleware.host import MiddlewareHost

Member = Agent[Any, Any]


class HandoffState(TeamState):
    """The state of a team whose agents hand the conversation to each other."""

    active_agent: str = ""
    """The name of the agent that has the conversation."""


class Share(BaseModel):
    """An agent's part of a run, up to the last time that it gave up the conversation."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    steps: int = 0
    usage: Usage = Usage()


def add_fields(composer: SchemaComposer[Any], team_state: type | None, members: Sequence[Member]) -> None:
    """Add the team's own fields and those of its members, whose state classes become its bases."""
    names = [member.name for member in members]
    models = list(dict.fromkeys(member.given_state for member in members if _is_model(member.given_state)))
    _refuse_disagreement(composer.name, team_state, models)
    for member in members:
        if member.given_state and _is_model(member.given_state):
            composer.add_base(with_open_outputs(member.given_state))
        elif member.given_state:
            composer.add_fields_from_model(member.given_state)
        composer.add_base(member.loop_state)
        for engine in member.engines.values():
            composer.add_inputs_of(engine)
        for model, specs in member.hooks.fields():
            composer.add_specs(specs, rules_from=model)
    states = [state for state in (team_state, *models) if state and issubclass(state, BaseModel)]
    declared = {name for state in states for name in state.model_fields}
    if subagents := {child.name: layout_of(child.schema) for member in members for child in member.children}:
        composer.add_specs(fields_for_parent(subagents, declared))

    def is_member(name: str | None) -> str | None:
        if name is not None and name not in names:
            raise ValueError(f"the team has no agent {name!r}. {suggest(name, names)}".rstrip("."))
        return name

    composer.add_base(TeamState if "active_agent" in declared else HandoffState).add_specs(
        [
            output_field("final_output", [member.engine.output_schema or str for member in members], "children"),
            declaration("active_agent", Annotated[str | None, AfterValidator(is_member)], source="MultiAgent"),
            declaration(
                "team_shares", Annotated[dict[str, Share], PerRun, Private, ByRuntime], {}, source="MultiAgent"
            ),
        ]
    )


def middleware_fields(host: "MiddlewareHost | None") -> set[str]:
    return {spec.name for spec in host.fields} if host else set()


def _is_model(state: type | None) -> bool:
    return state is not None and issubclass(state, BaseModel)


def _refuse_disagreement(name: str, team_state: Any, models: Sequence[Any]) -> None:
    """Of two bases that give a name different defaults or methods, the first would win unnoticed."""
    if len(models) < 2:
        return
    trial: SchemaComposer[Any] = SchemaComposer(name, team_state if _is_model(team_state) else StateSchema)
    for model in models:
        trial.add_specs(spec for spec in declarations_of(model) if not spec.owner)
    trial.build()
    for one, other in combinations(models, 2):
        mine, theirs = _methods_of(one), _methods_of(other)
        for method in sorted(mine.keys() & theirs.keys()):
            if mine[method] is not theirs[method]:
                raise SchemaError(
                    f"{one.__name__} and {other.__name__} both define {method!r}, and the agents of a hand-off "
                    "share one state. Rename one, or move it to a common base."
                )


def _methods_of(model: type) -> dict[str, object]:
    """Without migrations, of which every base's run."""
    found = {name: getattr_static(model, name) for name in dir(model) if not hasattr(StateSchema, name)}
    return {
        name: each
        for name, each in found.items()
        if (isfunction(each) or isinstance(each, property | classmethod | staticmethod))
        and not hasattr(getattr(each, "__func__", each), "migrates_to")
    }
