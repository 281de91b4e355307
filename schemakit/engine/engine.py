"""A chat model with its tools and its prompt."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from string import Formatter
from typing import TYPE_CHECKING, Any, Generic, NoReturn, cast

from langchain_core.messages import AIMessage, BaseMessage, SystemMessage
from langchain_core.runnables import Runnable, RunnableConfig, ensure_config
from pydantic import SecretStr
from typing_extensions import TypeAliasType, TypeVar

from schemakit.engine.providers.chunks import Chunks
from schemakit.engine.providers.clients import ready_to_stream, secrets_of
from schemakit.engine.providers.history import sendable
from schemakit.engine.tools.sources import as_tool
from schemakit.engine.tools.tool import BadArguments, Tool, output_tool
from schemakit.errors import SchemaError, UpdateError, quoted, suggest
from schemakit.modes import ASYNC, SYNC, Mode, drive

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

OutputT = TypeVar("OutputT", default=str)


@dataclass(frozen=True)
class Inherit:
    """A stand-in for a parent's model or tool of this name."""

    name: str


_MAIN = Inherit("main")


class Engine(Generic[OutputT]):
    """A LangChain chat model, or `"provider:model"`, with its tools and prompt.

    `system` is a `{field}` template or a function of the state. An engine holds clients and keys, so it cannot be
    serialised, and its repr leaves the model out.
    """

    def __init__(
        self,
        model: BaseChatModel | str | Inherit = _MAIN,
        *,
        name: str = "main",
        tools: Iterable[Any] = (),
        system: str | Callable[[Any], str] | None = None,
        input_schema: type | None = None,
        output_schema: type[OutputT] | dict[str, Any] | None = None,
    ) -> None:
        if not name or "." in name:
            raise SchemaError(f"{name!r} cannot name an engine: a name is not empty, and a dot stands for a child's.")
        self.name = name
        self.model: Any = _model_named(model) if isinstance(model, str) else model
        if not isinstance(self.model, Runnable | Inherit):
            raise SchemaError(f"engine {name!r} needs a LangChain chat model, not {type(model).__name__}.")
        if not (isinstance(system, str | None) or callable(system)):
            raise SchemaError(f"system of engine {name!r} is a string or a function, not a {type(system).__name__}.")
        self.system = system
        self.input_schema = input_schema
        self.output_schema: Any = output_schema
        if isinstance(tools, str | dict | Runnable) or callable(tools):
            raise SchemaError(f"engine {name!r} takes a list of tools, not a {type(tools).__name__}.")
        given = list(tools)
        self.provider_tools: list[dict[str, Any]] = [tool for tool in given if isinstance(tool, dict)]
        """Tools that the provider runs itself, such as its web search. They are sent as they are."""
        self.inherited_tools = [tool.name for tool in given if isinstance(tool, Inherit)]
        self.tools = [as_tool(tool) for tool in given if not isinstance(tool, dict | Inherit)]
        if output_schema is not None:
            self.tools.append(output := output_tool(output_schema))
            if isinstance(output_schema, dict):  # To a state, the answer is a dict that goes by the schema's name.
                self.output_schema = cast("Any", TypeAliasType)(output.name, dict[str, Any])
        if any(map(_is_function, self.provider_tools)):
            raise SchemaError(
                f"engine {name!r} is given a function's schema as a tool, with nothing to run. "
                "Pass StructuredTool(name=..., description=..., args_schema=schema, func=...)."
            )
        if (given or self.tools) and not isinstance(self.model, Inherit) and not hasattr(self.model, "bind_tools"):
            raise SchemaError(
                f"engine {name!r} has tools, which a {type(self.model).__name__} cannot take. Pass the chat model "
                "itself; for retries, set its max_retries or add ModelRetryMiddleware."
            )
        refuse_duplicates([*(tool.name for tool in self.tools), *self.inherited_tools], f"tools of engine {name!r}")
        self.template_fields = _template_fields(system, name) if isinstance(system, str) else []
        self._bound: dict[tuple[Tool, ...], Runnable[Any, Any]] = {}

    def __repr__(self) -> str:
        return f"Engine(name={self.name!r}, tools={[tool.name for tool in self.tools]})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"engine {self.name!r} holds a model and its keys, so it is never serialised")

    def __copy__(self) -> Engine[OutputT]:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _bound={})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine[OutputT]:
        return self

    def invoke(self, state: Any, config: RunnableConfig | None = None) -> AIMessage:
        """Make one model call on the state's messages."""
        return drive(self._ask(SYNC, state, config))

    async def ainvoke(self, state: Any, config: RunnableConfig | None = None) -> AIMessage:
        return await self._ask(ASYNC, state, config)

    def parse(self, reply: AIMessage) -> OutputT:
        """The typed output in a reply: its call of `output_schema`, or its text if the engine has none."""
        text: Any = str(reply.text)
        tool = next((tool for tool in self.tools if tool.route == "parse_output"), None)
        if tool is None:
            return text  # type: ignore[no-any-return]
        try:
            args = next(call["args"] for call in reply.tool_calls if call["name"] == tool.name)
            return tool.parse(tool.portable.restore(args))  # type: ignore[no-any-return]
        except (StopIteration, BadArguments) as error:
            raise UpdateError(f"engine {self.name!r} got no valid {tool.name}: {str(error) or 'no call'}.") from None

    def instructions(self, state: Any) -> str:
        """The system prompt for a state. Values are inserted as text, and never read as templates themselves."""
        if callable(self.system):
            return self.system(state)
        return self.system.format_map({name: state[name] for name in self.template_fields}) if self.system else ""

    def bound_to(self, tools: tuple[Tool, ...]) -> Runnable[Any, Any]:
        """The model with these tools on offer."""
        if (bound := self._bound.get(tools)) is None:
            if isinstance(self.model, Inherit):
                raise SchemaError(f"engine {self.name!r} inherits model {self.model.name!r}, but has no parent.")
            offer = [*(tool.definition for tool in tools), *self.provider_tools]
            model = ready_to_stream(self.model)
            bound = self._bound[tools] = model.bind_tools(offer) if offer else model
        return bound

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
        return secrets_of(self.model)

    async def _ask(self, mode: Mode, state: Any, config: RunnableConfig | None) -> AIMessage:
        prompt = with_system(self.instructions(state), sendable(state.get("messages") or []))
        model, chunks = self.bound_to(tuple(self.tools)), Chunks()
        return chunks.strict(await mode.method(model, "invoke", prompt, chunks.added_to(ensure_config(config))))


def with_system(system: str, history: list[BaseMessage]) -> list[BaseMessage]:
    if system and not system.isspace():
        history.insert(0, SystemMessage(system))
    return history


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


def _is_function(tool: dict[str, Any]) -> bool:
    return tool.get("type") in (None, "function", "object") and any(
        key in tool for key in ("function", "parameters", "input_schema", "properties", "toolSpec")
    )


def _template_fields(template: str, engine: str) -> list[str]:
    try:
        found = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
        roots = [re.split(r"[.\[]", field)[0] for field in found]
        if bad := [field for field, root in zip(found, roots, strict=True) if not root.isidentifier()]:
            raise ValueError(f"{{{bad[0]}}} is not a field")
    except ValueError as error:
        raise SchemaError(
            f"the system prompt of engine {engine!r} is not a valid template: {error}. "
            "Double a brace to keep it, or pass a function of the state."
        ) from None
    return list(dict.fromkeys(roots))


def _model_named(name: str) -> Any:
    try:
        from langchain.chat_models import init_chat_model

        return init_chat_model(name)
    except (ImportError, ValueError) as error:
        raise SchemaError(
            f"model {name!r} cannot be made: {error}. A model given as 'provider:model' needs schemakit's "
            "'langchain' extra and the provider's package."
        ) from error
