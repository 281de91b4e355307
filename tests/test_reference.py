"""The API reference shows every public name and member, and its docstrings explain them."""

import re
from importlib import import_module
from pathlib import Path

import griffe
import pytest
import yaml

ROOT = Path(__file__).parent.parent
MODULES = ["", ".events", ".planning", ".plugins", ".reducers", ".serving", ".testing"]
PUBLIC = [f"schemakit{module}.{name}" for module in MODULES for name in import_module(f"schemakit{module}").__all__]

# What public methods return. Users do not build these, so their constructors need no explaining.
RETURNED = [
    "schemakit.agent.keyed.Keyed",
    "schemakit.agent.result.Snapshot",
    "schemakit.graph.compiled.CompiledGraph",
    "schemakit.graph.threads.listing.ThreadInfo",
    "schemakit.schema.prebuilt.ToolMetadata",
    "schemakit.serving.Run",
]

# Members with no underscore that only schemakit's own modules use, by the class that defines them.
INTERNAL = {
    "Agent": "loop_state new_loop",
    "AgentState": "run_record",
    "BaseAgent": "assembled assembled_children check children hooks keeps_edits main_engine new_graph",
    "CompiledGraph": "stream_channels_list",
    "Database": "store",
    "Engine": "bound_to offer resolved secrets",
    "GraphBuilder": "channels_for compile_as compile_unchecked has_fields",
    "PlanState": "plan_calls plan_phase plan_verdict",
    "ScreenedEvents": "astream_events definition",
    "StoredGraph": "amended cache_for child_of given_saver locate on_thread reader reader_of saver_for steps values_at",
}

PACKAGE = griffe.load("schemakit", search_paths=[ROOT], docstring_parser="google")
PAGES = [page.read_text("utf-8") for page in sorted((ROOT / "docs/reference/api").glob("*.md"))]
ENTRIES = {
    path: (yaml.safe_load(block) or {"options": {}})["options"]
    for page in PAGES
    for path, block in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page, re.MULTILINE)
}


def find(path):
    found = PACKAGE[path.removeprefix("schemakit.")]
    return found.final_target if found.is_alias else found


def lineage(item):
    """A class and its bases, without those that adapt LangGraph's private names."""
    return [each for each in (item, *item.mro()) if each.module.name != "upstream"] if item.is_class else []


def declared_in(cls):
    """Its methods, properties and fields, without what a constructor only assigns."""
    return {
        name: member
        for name, member in cls.members.items()
        if not name.startswith("_") and name != "model_config"
        if not member.source.startswith("self.")
    }


def members_of(item):
    internal = {name for cls in lineage(item) for name in INTERNAL.get(cls.name, "").split()}
    members = {name: member for cls in reversed(lineage(item)) for name, member in declared_in(cls).items()}
    return {name: member for name, member in members.items() if name not in internal}


def shown_by(path):
    item, names = find(path), ENTRIES[path].get("members")
    if names is None:
        return list(declared_in(item).values()) if item.is_class else []
    return [find(item.all_members[name].canonical_path) for name in names or ()]


def faults_of(item, *, is_built=True):
    """What the docstring of a name or member leaves out."""
    if not item.docstring:
        return ["a docstring"]
    if twin := re.fullmatch(r"The async form of `(\w+)`\.", item.docstring.value):
        return [] if item.name == f"a{twin[1]}" and twin[1] in item.parent.members else ["its sync form"]
    sections = {section.kind.value: section.value for section in item.docstring.parse(warnings=False)}
    function = item if item.is_function else item.members.get("__init__") if item.is_class and is_built else None
    if function is None or not function.lineno:  # A dataclass's parameters are its fields.
        return []
    receiver = "cls" if "classmethod" in item.labels else "self"
    taken = {each.name for each in function.parameters} - {receiver}
    explained = {each.name.lstrip("*") for each in sections.get("parameters", ()) if each.description}
    faults = [f"the parameter {name}" for name in sorted(taken ^ explained)]
    has_result = str(function.returns) != "None"
    return faults + (["its result"] if has_result and not sections.keys() & {"returns", "yields"} else [])


def test_the_reference_has_every_public_name_under_a_path_that_users_import():
    shown = {find(path).path for path in ENTRIES if path in PUBLIC + RETURNED}
    assert [path for path in PUBLIC + RETURNED if find(path).path not in shown] == []


def test_the_reference_has_every_public_member():
    """An override is covered by the entry of its base, as a built-in plugin's hooks are by `Plugin`."""
    shown = {member.path for path in ENTRIES for member in shown_by(path)}
    missing = {
        member.path
        for item in map(find, PUBLIC + RETURNED)
        for name, member in members_of(item).items()
        if not any(f"{cls.path}.{name}" in shown for cls in lineage(item))
    }
    assert sorted(missing) == [], "List each in docs/reference/api, or in INTERNAL if users are not to call it."


@pytest.mark.parametrize("path", ENTRIES)
def test_docstrings_explain_each_parameter_and_result(path):
    is_built = path in PUBLIC and path not in RETURNED
    faults = {item.path: faults_of(item, is_built=is_built) for item in (find(path), *shown_by(path))}
    assert {name: found for name, found in faults.items() if found} == {}


def test_each_page_opens_with_a_table_of_its_names():
    for page in PAGES:
        listed = re.findall(r"^\| `(?:[\w.]+\.)?(\w+)` \|", page, re.MULTILINE)
        assert listed == re.findall(r"^::: [\w.]+\.(\w+)$", page, re.MULTILINE)
