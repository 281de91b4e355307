"""The shell examples of the guide to the command."""

import re
import shlex
import sys
from pathlib import Path

from tests.test_docs import ROOT, examples_in

GUIDE = ROOT / "docs/guides/command.md"


def test_each_command_of_the_guide_exits_as_it_says(cli, request):
    Path("shop.py").write_text(examples_in(GUIDE), "utf-8")
    request.addfinalizer(lambda: sys.modules.pop("shop", None))

    for line in re.findall(r"^schemakit (.*)", GUIDE.read_text("utf-8"), flags=re.MULTILINE):
        command, _, file = line.partition(" > ")
        done = cli(*shlex.split(command, comments=True))
        assert done.code == (1 if line.endswith("# exits with 1") else 0), (line, done.err)
        if file:
            Path(file).write_text(done.out, "utf-8")

    assert [each["thread"] for each in cli("threads", "shop.db", "--json").json] == ["t1"]
