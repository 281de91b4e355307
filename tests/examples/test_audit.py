import os
import re
import runpy
import subprocess
import sys
from contextlib import suppress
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
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["audit.py", *(args or [str(root)]), "--db", str(tmp_path / "audit.db")])
        assert example["main"]() == 0
        return capsys.readouterr().out

    return run


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def rows_in(out):
    return [re.split(r" {2,}", line.strip()) for line in out.partition("Report:")[2].splitlines()[3:]]


def test_it_reports_what_the_files_hold_and_says_which_model_it_uses(run, root):
    fill(root, {"a.py": BARE, "pkg/b.py": "def f(x=[]):\n    global y\n", "pkg/__init__.py": "", "c.txt": BARE})
    fill(root, {"z.py": "global z\n"})
    out = run()
    assert "rule-driven" in out
    assert "4 findings in 4 modules" in out
    assert rows_in(out) == [
        ["global", "2", "pkg/b.py:2 it rebinds y"],
        ["bare-except", "1", "a.py:3 it catches Ctrl-C too"],
        ["mutable-default", "1", "pkg/b.py:1 the calls of f share a default"],
    ]


def test_piped_output_is_a_few_lines_however_many_modules_there_are(run, root):
    fill(root, {f"m{number}.py": BARE for number in range(20)})
    out = run()
    assert "Reviewed 20 of 20 modules." in out
    assert len(out.splitlines()) == 9


def test_the_table_sums_up_the_kinds_past_the_tenth(example):
    kinds = [example["Kind"](name=f"kind-{number}", findings=2, example="a.py:1 odd") for number in range(13)]
    table = example["table_of"](example["Report"](modules=1, findings=26, kinds=kinds))
    assert table.row_count == 11
    assert [str(list(column.cells)[-1]) for column in table.columns[:2]] == ["3 more", "6"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a pty, and a file system that takes any name")
def test_a_terminal_gets_a_progress_bar_and_names_as_text(root, tmp_path):
    fill(root, {"\x1b]0;title\x07[red]:smile:.py": BARE, "b.py": ""})
    screen, terminal = os.openpty()
    command = [sys.executable, SCRIPT, root, "--db", tmp_path / "audit.db"]
    env = {"TERM": "xterm", "COLUMNS": "200", "PYTHONUTF8": "1", "PYTHONPATH": str(SCRIPT.parents[2])}
    out = b""
    with subprocess.Popen(command, stdout=terminal, env=env) as process, open(screen, "rb", buffering=0) as output:
        os.close(terminal)
        with suppress(OSError):  # Linux reports the end of a pty as an error.
            while chunk := output.read(4096):
                out += chunk
    assert process.returncode == 0
    assert re.search(rb"Reviewing.*0/2.*Reviewing.*2/2", out, re.DOTALL)
    assert rb"\x1b]0;title\x07[red]:smile:.py:3" in out
    assert b"\x1b]" not in out


def test_a_second_run_continues_the_thread_and_reviews_what_changed(run, root, example, tmp_path):
    fill(root, {"fixed.py": BARE, "same.py": BARE, "gone.py": BARE})
    run()
    fill(root, {"fixed.py": "x = 1\n"})
    (root / "gone.py").unlink()
    out = run()
    assert "Continuing the thread" in out
    assert "Reviewed 1 of 2 modules." in out
    assert "1 findings in 2 modules" in out
    with example["build"](db=str(tmp_path / "audit.db")) as lead:
        memories = [lead.get_state(str(root), child="reviewer", key=key).messages for key in ("fixed.py", "same.py")]
    assert [sum(message.type == "human" for message in memory) for memory in memories] == [2, 1]


def test_an_interrupted_audit_is_finished_by_the_next_run(run, root, example, tmp_path):
    fill(root, {"a.py": BARE})
    broken = ScriptedModel([call("list_modules"), ConnectionError("down")])
    with example["build"](broken, str(tmp_path / "audit.db")) as lead, pytest.raises(ConnectionError):
        example["audit"](lead, root)
    assert "This run made 7 model calls, and the thread 7." in run()


def test_odd_files_are_findings_and_never_crashes(run, root, example, tmp_path):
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
    with example["build"](db=str(tmp_path / "audit.db")) as lead:
        reviews = lead.get_state(str(root)).reviews
    found = {f"{module}:{each.line} {each.kind}" for module, review in reviews.items() for each in review.findings}
    assert found == {"bom.py:3 bare-except", "latin.py:1 unreadable", "broken.py:2 syntax-error", f"nul.py:1 {nul}"}


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such names")
def test_names_are_shown_as_text(run, root):
    fill(root, {"\x1b[31m[bold]red\n.py": BARE, os.fsdecode(b"caf\xe9.py"): "\n\nglobal x\n"})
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
    report = example["Report"](modules=0, findings=0, kinds=[])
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
