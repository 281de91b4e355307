import re
import subprocess
import sys
from pathlib import Path

import pytest

from schemakit import MultiAgent
from tests.cli import shop
from tests.storage.support import agent_with

SHOP = "tests.cli.shop"


def test_a_state_is_a_table_of_its_fields(cli):
    shown = cli("show", f"{SHOP}:Shop")
    assert shown.code == 0
    assert shown.row("field", "type", "default", "reducer", "markers", "source")
    assert shown.row("notes", "list[str]", "[]", "append", "Progress, Shared", "Shop")
    assert shown.row("city", "'[red]Oslo[/red]'")
    assert shown.row("token", "Live")


def test_an_agent_shows_its_engines_routes_and_children_too(cli):
    shown = cli("show", f"{SHOP}:shop")
    assert shown.row("stall_steps", "plugin StallGuard")
    assert shown.row("main", "ScriptedModel('scripted')", "note, refund")
    assert shown.row("clerk.main", "Inherit('main')")
    assert shown.row("refund", "function")
    assert shown.row("clerk", "agent")
    assert shown.row("clerk", "Desk", "customer")


@pytest.mark.parametrize("name", ["Shop", "shop", "shop.graph", "clerk", "team"])
def test_json_is_a_snapshot_that_equals_its_subject_and_holds_no_live_value(cli, name):
    shown = cli("show", f"{SHOP}:{name}", "--json")
    assert shown.json["fields"]["messages"]["reducer"] == "add_messages"
    assert "hunter2" not in shown.out
    Path("old.json").write_text(shown.out)
    assert cli("diff", "old.json", f"{SHOP}:{name}", "--json").json == {"safe": True, "changes": []}


def test_mermaid_draws_tools_and_children_with_names_as_text(cli):
    chart = cli("show", f"{SHOP}:shop", "--mermaid")
    assert chart.out.startswith("flowchart LR\n")
    assert chart.row('(["refund"])')
    assert chart.row("n0 ==>", "by customer")
    assert "odd #34;name#34; #60;b#62;" in cli("show", f"{SHOP}:team", "--mermaid").out


def test_a_hand_off_shows_its_transfers_and_no_member_as_a_tool(cli, monkeypatch):
    members = [agent_with(name=name) for name in ("front", "billing", "repairs")]
    desk = MultiAgent(members, mode="handoff", handoffs={"front": ["billing", "repairs"], "billing": ["front"]})
    monkeypatch.setattr(shop, "team", desk)

    assert cli("show", f"{SHOP}:team").row("front", "billing, repairs")
    snapshot = cli("show", f"{SHOP}:team", "--json").json
    assert snapshot["transfers"] == {"front": ["billing", "repairs"], "billing": ["front"], "repairs": []}
    assert "tool_routes" not in snapshot
    chart = cli("show", f"{SHOP}:team", "--mermaid").out
    names = dict(re.findall(r'(n\d+)\["(\w+):', chart))
    drawn = [(names[one], names[other]) for one, other in re.findall(r"(n\d+) -\.->\|transfer\| (n\d+)", chart)]
    assert drawn == [("front", "billing"), ("front", "repairs"), ("billing", "front")]


def test_the_command_runs_as_a_module_on_a_file_and_keeps_its_prints_out_of_the_json(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "mine.py").write_text("from schemakit import LLMState as State\nprint('hello')\n")
    command = [sys.executable, "-m", "schemakit.cli", "show", "app/mine.py:State", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout[0], done.stderr) == ("{", "hello\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["show", "shop"], "must be module:name"),
        (["show", "nowhere:State"], "No module named 'nowhere'"),
        (["show", "nowhere.py:State"], "no file nowhere.py"),
        (["show", "raising:State"], "RuntimeError: two lines"),
        (["show", f"{SHOP}:Shopp"], "Did you mean 'Shop'"),
        (["show", f"{SHOP}:note"], "is a function"),
        (["show", f"{SHOP}:shop", "--json", "--mermaid"], "exclude each other"),
        (["show", f"{SHOP}:shop", "--jsno"], "--jsno"),
        (["show"], "Missing argument"),
        (["shwo"], "shwo"),
        ([], "Missing command"),
    ],
)
def test_bad_input_gets_one_line(cli, args, message):
    Path("raising.py").write_text("raise RuntimeError('two\\nlines')\n")
    assert message in cli(*args).error


def test_help_lists_the_commands(cli):
    shown = cli("--help")
    assert shown.code == 0
    assert all(shown.row(name) for name in ("show", "diff", "run", "threads", "inspect"))


def test_in_a_notebook_schemas_states_and_results_are_tables_of_text():
    result = shop.shop.run(shop.orders(shop.call("note", text="<script>alert(1)</script>")))
    tables = [each._repr_html_() for each in (shop.Shop, shop.shop.schema, result.state, result)]
    assert all(table.startswith("<table>") and "notes" in table for table in tables)
    assert not any("<script>" in table or "hunter2" in table for table in tables)
    assert "append" in tables[0]
    assert all("&lt;script&gt;" in table for table in tables[2:])
    assert "completed" in tables[3]
