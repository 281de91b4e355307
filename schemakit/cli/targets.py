"""What the command's arguments name: objects in the user's code, and JSON files."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from schemakit.agent.base import BaseAgent
from schemakit.errors import SchemakitError, suggest
from schemakit.graph import CompiledGraph
from schemakit.schema.state import StateSchema

Subject = BaseAgent[Any, Any] | CompiledGraph | type[StateSchema]


class BadInput(SchemakitError):
    """An argument of the command, or what it names, cannot be used."""


def load_subject(target: str) -> Subject:
    found = _load(target)
    if isinstance(found, BaseAgent | CompiledGraph) or (isinstance(found, type) and issubclass(found, StateSchema)):
        return found
    kind = "class" if isinstance(found, type) else type(found).__name__
    raise BadInput(f"{target} is a {kind}, and neither an agent, a compiled graph nor a subclass of StateSchema.")


def load_agent(target: str) -> BaseAgent[Any, Any]:
    if not isinstance(found := load_subject(target), BaseAgent):
        raise BadInput(f"{target} is not an agent. Name an Agent, a MultiAgent or a PlanAgent.")
    return found


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # Given bytes, it reads UTF-8, 16 and 32, with or without a BOM.
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None


def _load(target: str) -> Any:
    module, _, attributes = target.rpartition(":")
    if not module or not attributes:
        raise BadInput(f"{target!r} must be module:name, as in app.agents:lead, or path/to/file.py:name.")
    folders = [os.getcwd()]
    if module.endswith(".py"):
        if not (path := Path(module)).is_file():
            raise BadInput(f"there is no file {module}.")
        folders, module = [str(path.resolve().parent), *folders], path.stem
    sys.path[:0] = folders
    try:
        found = import_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {module} failed with {type(error).__name__}: {error}") from error
    for name in attributes.split("."):
        if not hasattr(found, name):
            options = [each for each in dir(found) if not each.startswith("_")]
            raise BadInput(f"{module} has no {attributes!r}. {suggest(name, options)}")
        found = getattr(found, name)
    return found
