"""A chat model with its tools and its prompt."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, overload

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from pydantic import SecretStr
from typing_extensions import TypeVar

from schemakit.engine.outputs import Output, unboxed
from schemakit.engine.prompts import System, Template, system_message, with_system
from schemakit.engine.providers.binding import LastBinding, Offer, Options, is_function
from schemakit.engine.providers.calls import without_calls
from schemakit.engine.providers.chunks import Chunks
from schemakit.engine.providers.clients import clients_of, is_configurable, secrets_of
from schemakit.engine.providers.history import sendable
from schemakit.engine.providers.replies import answer_in, cut_short
from schemakit.engine.tools.sources import as_tool, current
from schemakit.engine.tools.tool import BadArguments, Tool
from schemakit.errors import SchemaError, UpdateError, quoted, suggest
from schemakit.json_data import json_text
from schemakit.modes import ASYNC, SYNC, Mode, drive

if TYPE_CHECKING:
    from langchain.agents.structured_output import ResponseFormat
    from langchain_core.language_models import LanguageModelInput
    from typing_extensions import TypeForm

OutputT = TypeVar("OutputT", default=str)


@dataclass(frozen=True)
class Inherit:
    """A stand-in for an ancestor's model or tool, as in `Engine(Inherit("fast"), tools=[Inherit("search")])`."""

    name: str
    """The name of the ancestor's engine or tool."""


_MAIN = Inherit("main")

Model: TypeAlias = "Runnable[LanguageModelInput, Any] | str | Inherit"
SystemSource: TypeAlias = System | Callable[[Any], System | None] | None


class Engine(Generic[OutputT]):
    """A chat model with its tools, system prompt and output schema.

    An engine holds clients and keys, so it cannot be serialised, and its repr leaves the model out.

    Args:
        model: A LangChain chat model, `"provider:model"`, or `Inherit(name)`. By default, the parent's model.
        name: Its name in `state.engines`, and for `Inherit`.
        tools: Functions, LangChain tools, pydantic classes with `__call__`, `Inherit(name)`, or dicts for tools that
            the provider runs itself.
        system: A `{field}` template, a `SystemMessage`, or a function of the state that gives text or a
            `SystemMessage`.
        input_schema: A class whose fields the engine needs in the state.
        output_schema: The type of the answer, a JSON schema, or LangChain's `ToolStrategy` or `ProviderStrategy`. By
            default the answer is text.

    Raises:
        SchemaError: If the model cannot be made or cannot take tools, two tools have one name, or an option is invalid.
    """

    @overload
    def __init__(
        self,
        model: Model = ...,
        *,
        name: str = ...,
        tools: Iterable[Any] = ...,
        system: SystemSource = ...,
        input_schema: type | None = ...,
        output_schema: ResponseFormat[OutputT] | dict[str, Any] | None = ...,
    ) -> None: ...

    # Inside a union, type checkers take `Answer | Decline` for its first member.
    @overload
    def __init__(
        self,
        model: Model = ...,
        *,
        name: str = ...,
        tools: Iterable[Any] = ...,
        system: SystemSource = ...,
        input_schema: type | None = ...,
        output_schema: TypeForm[OutputT],
    ) -> None: ...

    def __init__(
        self,
        model: Model = _MAIN,
        *,
        name: str = "main",
        tools: Iterable[Any] = (),
        system: SystemSource = None,
        input_schema: type | None = None,
        output_schema: object = None,
    ) -> None:
        if not name or "." in name:
            raise SchemaError(f"{name!r} cannot name an engine: a name is not empty, and a dot stands for a child's.")
        self.name = name
        self.model: Any = _model_named(model) if isinstance(model, str) else model
        if not isinstance(self.model, Runnable | Inherit):
            raise SchemaError(f"engine {name!r} needs a LangChain chat model, not {type(model).__name__}.")
        if not (isinstance(system, System | None) or callable(system)):
            raise SchemaError(
                f"system of engine {name!r} is a string, a SystemMessage or a function, not a {type(system).__name__}."
            )
        self.system = system
        self.input_schema = input_schema
        self.output = Output(output_schema)
        self.output_schema: Any = self.output.annotation
        if isinstance(tools, str | dict | Runnable) or callable(tools):
            raise SchemaError(f"engine {name!r} takes a list of tools, not a {type(tools).__name__}.")
        given = list(tools)
        self.provider_tools: list[dict[str, Any]] = [tool for tool in given if isinstance(tool, dict)]
        """Tools that the provider runs itself, such as its web search. They are sent as they are."""
        self.inherited_tools = [tool.name for tool in given if isinstance(tool, Inherit)]
        self.tools = [as_tool(tool) for tool in given if not isinstance(tool, dict | Inherit)]
        self.tools += self.output.tools.values()
        if any(map(is_function, self.provider_tools)):
            raise SchemaError(
                f"engine {name!r} is given a function's schema as a tool, with nothing to run. "
                "Pass StructuredTool(name=..., description=..., args_schema=schema, func=...)."
            )
        if (given or self.tools) and not isinstance(self.model, Inherit):
            _check_takes_tools(self.model, name)
        refuse_duplicates([*(tool.name for tool in self.tools), *self.inherited_tools], f"tools of engine {name!r}")
        self._template = Template(system if isinstance(system, str) else "")
        self.template_fields = self._template.fields
        self._offers: dict[tuple[tuple[Tool, ...], bool], Offer] = {}

    def __repr__(self) -> str:
        return f"Engine(name={self.name!r}, tools={[tool.name for tool in self.tools]})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"engine {self.name!r} holds a model and its keys, so it is never serialised")

    def __copy__(self) -> Engine[OutputT]:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _offers={})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine[OutputT]:
        return self

    def invoke(self, state: Any, config: RunnableConfig | None = None) -> AIMessage:
        """Make one model call, with the system prompt and the state's messages. It runs no tool.

        Args:
            state: A state with `messages`, and the fields that the prompt names.
            config: A LangChain config.

        Returns:
            The model's reply.

        Raises:
            SchemaError: If the engine inherits its model and has no parent.
        """
        return drive(self._ask(SYNC, state, config))

    async def ainvoke(self, state: Any, config: RunnableConfig | None = None) -> AIMessage:
        """The async form of `invoke`."""
        return await self._ask(ASYNC, state, config)

    def parse(self, reply: AIMessage) -> OutputT:
        """Read the answer in a reply.

        Args:
            reply: A reply from `invoke`.

        Returns:
            A value of `output_schema`, or the reply's text if the engine has none.

        Raises:
            UpdateError: If the reply holds no valid output.
        """
        output: Any = answer_in(reply)
        tools = self.output.tools
        call = next((call for call in reply.tool_calls if call["name"] in tools), None)
        try:
            if tools and (cut := cut_short(reply)):
                raise BadArguments(f"the reply was {cut}")
            if call:
                output = unboxed(tools[call["name"]].parse(tools[call["name"]].portable.restore(call["args"])))
            elif self.output.native:
                output = self.output.from_text(output)
            elif not self.output.takes_text:
                raise BadArguments("no call")
        except BadArguments as error:
            raise UpdateError(f"engine {self.name!r} got no valid {' or '.join(tools)}: {error}.") from None
        return output  # type: ignore[no-any-return]

    def instructions(self, state: Any) -> System:
        """Build the system prompt for a state.

        Args:
            state: The state that fills the template, or that the `system` function is given.

        Returns:
            Text or a `SystemMessage`. The text is empty if there is no prompt.

        Raises:
            UpdateError: If a `system` function returns something else.
        """
        if not callable(self.system):
            return self.system if isinstance(self.system, SystemMessage) else self._template.filled(state)
        if not isinstance(system := self.system(state), System | None):
            raise UpdateError(
                f"system of engine {self.name!r} must give a string or a SystemMessage, not a {type(system).__name__}."
            )
        return system or ""

    def bound_to(
        self, tools: tuple[Tool, ...], *, is_last: bool = False, earlier: LastBinding | None = None
    ) -> Runnable[Any, Any]:
        """The model as it is now, with these tools on offer. For the last answer of a run, it has no others."""
        if isinstance(self.model, Inherit):
            raise SchemaError(f"engine {self.name!r} inherits model {self.model.name!r}, but has no parent.")
        if (offer := self._offers.get((tools, is_last))) is None:
            if tools:  # They may be its agent's children or transfers.
                _check_takes_tools(self.model, self.name)
            offer = offer_of(tools)
            offer = self.offer([*offer.tools, *(() if is_last else self.provider_tools)], offer.settings, is_last)
            self._offers[tools, is_last] = offer
        return (earlier or LastBinding()).with_offer(self.model, offer)

    def offer(self, definitions: Sequence[object], settings: Options, is_last: bool) -> Offer:
        """A tool that is withheld must not stay on offer because the model came with it bound."""
        has_tools = self.tools or self.inherited_tools
        return Offer(definitions, settings, "none" if is_last else "providers" if has_tools else "all")

    def resolved(self, engines: Mapping[str, Engine[Any]], owner: str) -> Engine[OutputT]:
        """A copy whose model is real, taken from `engines` if it is inherited."""
        if not isinstance(self.model, Inherit):
            return self
        if self.model.name not in engines:
            way_out = suggest(self.model.name, engines) if engines else "Give it a model, or run it as a child."
            raise SchemaError(f"{owner} inherits the model of engine {self.model.name!r}, which it lacks. {way_out}")
        twin = copy(self)
        twin.model = engines[self.model.name].model
        return twin

    def secrets(self) -> list[SecretStr]:
        """The keys that the model's clients hold."""
        return secrets_of(self.model)

    async def _ask(self, mode: Mode, state: Any, config: RunnableConfig | None) -> AIMessage:
        prompt = with_system(system_message(self.instructions(state)), sendable(state.get("messages") or []))
        model = self.bound_to(tuple(map(current, self.tools)))
        reply: AIMessage = await mode.method(model, "invoke", prompt, Chunks().added_to(ensure_config(config)))
        if isinstance(reply, AIMessage) and reply.tool_calls and cut_short(reply):  # No tool node may run these.
            return without_calls(reply, {at: json_text(call["args"]) for at, call in enumerate(reply.tool_calls)})
        return reply


def offer_of(tools: Sequence[Tool]) -> Offer:
    """An output that the provider enforces is no tool to the model, but a format for its text."""
    settings = next(({"response_format": tool.response_format} for tool in tools if tool.response_format), {})
    return Offer([tool.definition for tool in tools if not tool.response_format], settings)


def by_name(engines: Sequence[Engine[Any]]) -> dict[str, Engine[Any]]:
    if not isinstance(engines, list | tuple) or not all(isinstance(engine, Engine) for engine in engines):
        raise SchemaError("engines= takes a list of Engine objects, each with its own name=.")
    distinct = list(dict.fromkeys(engines))
    refuse_duplicates([engine.name for engine in distinct], "engines")
    return {engine.name: engine for engine in distinct}


def refuse_duplicates(names: Sequence[str], what: str) -> None:
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1})
        raise SchemaError(f"two {what} are named {quoted(repeated)}. Rename one.")


def _check_takes_tools(model: object, name: str) -> None:
    for client in clients_of(model):
        if not is_configurable(client) and not hasattr(client, "bind_tools"):
            kind = type(client).__name__
            raise SchemaError(f"engine {name!r} has tools, which a {kind} cannot take. Pass a chat model.")


def _model_named(name: str) -> Any:
    try:
        from langchain.chat_models import init_chat_model

        return init_chat_model(name)
    except (ImportError, ValueError) as error:
        raise SchemaError(
            f"model {name!r} cannot be made: {error}. A model given as 'provider:model' needs schemakit's "
            "'langchain' extra, the provider's package and its key. With no key, use schemakit.testing.ScriptedModel."
        ) from error
