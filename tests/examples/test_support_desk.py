import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from schemakit.cli import main
from schemakit.testing import check_schema

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "support_desk.py"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture
def db(tmp_path):
    return str(tmp_path / "desk.db")


def case_of(desk, customer):
    return desk.get_state("desk", child="specialist", key=customer)


def test_the_story_is_the_same_when_it_is_told_again(example, db, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["support_desk.py", "--db", db])
    example.main()
    out = capsys.readouterr().out
    assert "to c-8: We are open" in out
    assert "opens with refunded_cents=1999" in out
    assert "to c-17: Refunded 5.00, which makes 24.99." in out
    assert "to c-42: No refund, sorry. The parcel arrives today." in out
    example.main()
    assert capsys.readouterr().out == out


def test_a_specialist_remembers_its_own_customer_only(example, db):
    for inbox in ({"c-1": "kettle", "c-2": "parcel"}, {"c-2": "invoice"}, {"c-1": "lid"}):
        with example.build(db) as desk:
            result = example.receive(desk, inbox)
    assert result.output == "c-1: Of course. You wrote 'kettle'."
    with example.build(db) as desk:
        assert [each.text for each in case_of(desk, "c-2").messages if each.type == "human"] == ["parcel", "invoice"]


@pytest.mark.parametrize("release", [1, 2])
def test_refunds_wait_across_restarts_and_an_upgrade_and_only_the_approved_one_is_paid(example, db, release):
    with example.build(db, release) as desk:
        assert len(example.receive(desk, {"c-1": "refund 19.99", "c-2": "refund 80"}).pending) == 2
    with example.build(db) as desk:
        assert [pause.key for pause in example.decide(desk, {"c-2": example.REJECT}).pending] == ["c-1"]
    with example.build(db) as desk:
        example.decide(desk, {"c-1": example.APPROVE})
        assert [case_of(desk, customer).refunded_cents for customer in ("c-1", "c-2")] == [1999, 0]


def test_the_new_state_is_sound_and_its_migration_covers_the_change(example, tmp_path, monkeypatch, capsys):
    check_schema(example.Case, max_examples=5)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["show", f"{SCRIPT}:OldCase", "--json"]) == 0
    (snapshot := tmp_path / "old.json").write_text(capsys.readouterr().out)
    assert main(["diff", str(snapshot), f"{SCRIPT}:Case"]) == 0
    assert "migrated" in capsys.readouterr().out
