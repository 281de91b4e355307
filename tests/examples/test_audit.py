import os
import runpy
import sys
from pathlib import Path

import pytest
from langchain_core.messages import ToolMessage

from schemakit.testing import ScriptedModel, call

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "audit.py"
BARE = "try:\n    pass\nexcept:\n    pass\n"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "project").mkdir()
    return root


@pytest.fixture
def run(example, root, tmp_path, monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["audit.py", *(args or [str(root)]), "--db", str(tmp_path / "audit.db")])
        assert example["main"]() == 0
        return capsys.readouterr().out

    return run


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def test_it_reports_what_the_files_hold_and_says_which_model_it_uses(run, root):
    fill(root, {"a.py": BARE, "pkg/b.py": "def f(x=[]):\n    global y\n", "pkg/__init__.py": "", "c.txt": BARE})
    out = run()
    assert "rule-driven" in out
    assert "reviewed pkg/b.py: 2 found" in out
    assert "3 findings in 3 modules" in out
    assert all(line in out for line in ("a.py:3 bare-except", "pkg/b.py:1 mutable-default", "pkg/b.py:2 global"))


def test_a_second_run_continues_the_thread_and_reviews_what_changed(run, root, example, tmp_path):
    fill(root, {"fixed.py": BARE, "same.py": BARE, "gone.py": BARE})
    run()
    fill(root, {"fixed.py": "x = 1\n"})
    (root / "gone.py").unlink()
    out = run()
    assert "Continuing the thread" in out
    assert (out.count("reviewed "), "1 findings in 2 modules" in out) == (1, True)
    with example["build"](db=str(tmp_path / "audit.db")) as lead:
        memories = [lead.get_state(str(root), child="reviewer", key=key).messages for key in ("fixed.py", "same.py")]
    assert [sum(message.type == "human" for message in memory) for memory in memories] == [2, 1]


def test_an_interrupted_audit_is_finished_by_the_next_run(run, root, example, tmp_path):
    fill(root, {"a.py": BARE})
    broken = ScriptedModel([call("list_modules"), ConnectionError("down")])
    with example["build"](broken, str(tmp_path / "audit.db")) as lead, pytest.raises(ConnectionError):
        example["audit"](lead, root)
    assert "This run made 7 model calls, and the thread 7." in run()


def test_odd_files_are_findings_and_never_crashes(run, root):
    files = {
        "bom.py": b"\xef\xbb\xbf" + BARE.replace("\n", "\r\n").encode(),
        "declared.py": b"# coding: latin-1\nname = '\xe9'\n",
        "latin.py": b"x = 1\ny = 2\nname = '\xe9'\n",
        "broken.py": "x = 1\ndef (:\n",
        "nul.py": b"x = '\x00'\n",
        "{braces}.py": "pattern = '\\d {x}'\n",
    }
    fill(root, files)
    (root / "folder.py").mkdir()
    out = run()
    assert "4 findings in 6 modules" in out
    nul = "unreadable" if sys.version_info >= (3, 14) else "syntax-error"  # There `tokenize` refuses it already.
    expected = ("bom.py:3 bare-except", "latin.py:1 unreadable", "broken.py:2 syntax-error", f"nul.py:1 {nul}")
    assert all(line in out for line in expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_names_are_shown_as_text(run, root):
    fill(root, {"\x1b[31m[bold]red\n.py": BARE, os.fsdecode(b"caf\xe9.py"): BARE})
    out = run()
    assert "\x1b" not in out
    assert r"\x1b[31m[bold]red\n.py:3" in out
    assert r"caf\xe9.py:3" in out


def test_hidden_folders_environments_and_links_out_are_skipped(run, root, tmp_path):
    fill(tmp_path, {"outside/secret.py": BARE})
    fill(root, {".venv/a.py": BARE, ".git/b.py": BARE, "env/c.py": BARE, "env/pyvenv.cfg": ""})
    (root / "link.py").symlink_to(tmp_path / "outside" / "secret.py")
    (root / "linked").symlink_to(tmp_path / "outside")
    assert "0 findings in 0 modules" in run()


def test_a_model_cannot_send_a_reviewer_out_of_the_directory(example, root, tmp_path):
    fill(tmp_path, {"secret.py": "PASSWORD = 1\n"})
    report = example["Report"](modules=0, findings=0, by_kind={}, examples=[])
    for module in ("../secret.py", str(tmp_path / "secret.py")):
        model = ScriptedModel([call("reviewer", task="Read it.", module=module), call("read_module"), "No.", report])
        example["audit"](example["build"](model), root)
        results = [message.text for message in model.prompts[2] if isinstance(message, ToolMessage)]
        assert results == ["Cannot read it: the directory has no such module."]


def test_bad_arguments_end_in_a_message(run, root, capsys):
    with pytest.raises(SystemExit):
        run(str(root / "missing"))
    assert "is not a directory" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"error: .*nowhere"):
        run(str(root), "--model", "nowhere:x")
