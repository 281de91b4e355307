import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.providers.mock import Call, MockProvider, Reply

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REPLIES = {
    "README.md": [Reply(calls=[Call("record", {"finding": {"line": 1, "problem": "Division by zero."}})]), "Done."],
    "docs/guides/agents.md": [
        Reply(calls=[Call("record", {"finding": "A bare except hides errors."})]),
        Reply(calls=[Call("Report", {"summary": "One problem."})]),
        Reply(calls=[Call("Report", {"summary": "I found nothing wrong with this module."})]),
        Reply(calls=[Call("Report", {"summary": "No problems."})]),
    ],
}
"""What the provider says to the examples that name a real model."""


def name_of(page):
    return str(page.relative_to(ROOT))


def examples_in(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    lines, inside = [], False
    for line in page.read_text("utf-8").splitlines():
        inside = inside and not line.startswith("```")
        lines.append(line if inside else "")
        inside = inside or line.startswith("```python")
    return "\n".join(lines)


def links_in(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    return [(page.parent / target).resolve() for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)]


@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page).strip()], ids=name_of)
def test_every_example_on_the_page_runs_and_prints_what_it_shows(page, tmp_path):
    script = tmp_path / f"{page.stem.replace('-', '_')}_examples.py"
    script.write_text(code := examples_in(page), "utf-8")
    with MockProvider(*REPLIES.get(name_of(page), ())) as provider:
        env = os.environ | {"OPENAI_API_KEY": "none", "OPENAI_BASE_URL": f"{provider.url}/v1"}
        done = subprocess.run(
            [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240
        )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == re.findall(r"^\s*#> ?(.*)", code, flags=re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_that_exist(page):
    assert [link for link in links_in(page) if not link.exists()] == []


def test_links_lead_from_the_readme_to_every_page():
    reached = [PAGES[0]]
    for page in reached:
        reached += {link for link in links_in(page) if link.suffix == ".md" and link not in reached}
    assert [name_of(page) for page in PAGES if page not in reached] == []
