import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from schemakit.testing import call
from tests.cli.shop import NASTY, SHOWN, orders

SHOP = "tests.cli.shop:shop"
REFUND = call("refund", amount=5)


def resume_command(text):
    return shlex.split(text.partition("To resume: schemakit ")[2].splitlines()[0])


def test_the_answer_goes_to_standard_output_and_progress_beside_it(cli):
    done = cli("run", SHOP, orders(call("clerk", task=orders(call("note", text="a\tb")), customer="ann")))
    assert (done.code, done.out) == (0, "a\tb\n")
    for line in (
        "shop: call clerk",
        'shop > clerk:ann: call note {"text": "a\\tb"}',
        'wrote {"notes"',
        "4 model calls",
    ):
        assert line in done.err


def test_a_thread_continues_in_its_database(cli, database):
    for text in "ab":
        done = cli("run", SHOP, orders(call("note", text=text)), "--thread", "t", "--db", database, "--json")
    assert (done.json["stop_reason"], done.json["output"], done.json["state"]["notes"]) == (
        "completed",
        "b",
        ["a", "b"],
    )
    assert not {"token", "engines", "stall_steps"} & done.json["state"].keys()
    assert not Path("schemakit.db").exists()


def test_an_agents_own_database_is_used_unless_another_is_given(cli):
    Path("owner.py").write_text("from tests.cli.shop import shop\nagent = shop.with_options(checkpointer='own.db')\n")
    cli("run", "owner:agent", "hi", "--thread", "a")
    cli("run", "owner:agent", "hi", "--thread", "b", "--db", "other.db")
    listed = {
        path.name: [each["thread"] for each in cli("threads", path, "--json").json] for path in Path().glob("*.db")
    }
    assert listed == {"own.db": ["a"], "other.db": ["b"]}


@pytest.mark.parametrize(
    ("flags", "code", "reason", "calls"),
    [
        ([], 1, "stalled", 5),
        (["--max-steps", 2], 1, "max_steps", 2),
        (["--max-steps-without-progress", 3], 1, "stalled", 3),
        (["--max-steps-without-progress", 0], 0, "completed", 8),
    ],
)
def test_limits_replace_the_agents_own(cli, flags, code, reason, calls):
    done = cli("run", SHOP, orders(*[call("where")] * 7), *flags, "--json")
    assert (done.code, done.json["stop_reason"], done.json["usage"]["model_calls"]) == (code, reason, calls)


@pytest.mark.parametrize(
    ("typed", "notes", "told"),
    [
        ("y\n", ["refund 5"], "refunded"),
        ("\nmaybe\nYes\r\n", ["refund 5"], "refunded"),
        ("n too much\n", [], "too much"),
        ('e {"amount": 3}\n', ["refund 3"], "edited"),
        ('e {"amount": "x"}\ne {oops\ne\n{"amount": 2}\n', ["refund 2"], "edited"),
    ],
)
def test_approvals_are_asked_until_the_answer_is_valid(cli, typed, notes, told):
    done = cli("run", SHOP, orders(REFUND), "--json", typed=typed)
    assert 'shop wants to call refund with {"amount": 5}' in done.err
    assert (done.code, done.json["state"]["notes"], told in done.json["output"]) == (0, notes, True)


def test_with_nobody_to_answer_the_thread_stays_paused_and_can_be_resumed(cli):
    inner = call("clerk", task=orders(call("refund", amount=7)), customer="ann")
    paused = cli("run", SHOP, orders([REFUND, inner]), "--json", typed="y\n")
    assert (paused.code, [pause["path"] for pause in paused.json["pending"]]) == (3, [["shop", "clerk:ann"]])
    done = cli(*resume_command(paused.err), "--json", typed="y\n")
    assert (done.code, done.json["state"]["notes"]) == (0, ["refund 5", "refund 7"])


@pytest.mark.parametrize(("typed", "answer"), [("blue\n", "'blue'"), ('{"a": 1}\n', "{'a': 1}")])
def test_a_tools_own_question_takes_text_or_json(cli, typed, answer):
    assert cli("run", SHOP, orders(call("ask", question="Which?")), typed=typed).out == f"{answer}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_input_file_gives_fields_and_live_values_which_last_through_a_pause(cli, encoding):
    fields = json.dumps({"city": "Tromsø", "token": "abc"}, indent=1, ensure_ascii=False)
    Path("in.json").write_text(fields, encoding=encoding, newline="\r\n")
    assert cli("run", SHOP, orders(REFUND, call("where")), "--input", "in.json", typed="y\n").out == "Tromsø 3\n"


@pytest.mark.parametrize("data", ["hi", ["hi"], {"messages": [{"role": "user", "content": "hi"}]}])
def test_an_input_file_may_hold_the_messages(cli, data):
    Path("in.json").write_text(json.dumps(data))
    assert cli("run", SHOP, "--input", "in.json").out == "hi\n"


def test_text_from_models_tools_and_errors_takes_no_effect(cli):
    calls = [call("fail", text=NASTY), call("ask", question=NASTY), call("clerk", task=NASTY, customer=NASTY)]
    done = cli("run", SHOP, orders(*calls, call("note", text=NASTY)), typed="fine\n")
    assert done.out.startswith(SHOWN)
    assert f"ValueError: {SHOWN}" in done.err
    assert not set(done.out + done.err) & set("\x1b\x07\x9b\r\u202e")


def test_text_that_is_not_unicode_is_still_shown(cli):
    assert cli("run", SHOP, "caf\udce9").out == "caf\\udce9\n"
    assert cli("run", SHOP, "caf\udce9", "--json").json["state"]["messages"][0]["content"] == "caf\udce9"


def test_a_failed_run_gets_one_line_that_says_how_to_resume(cli):
    done = cli("run", "tests.cli.shop:down", "hi")
    assert (done.code, done.err.count("\n")) == (1, 1)
    assert f"ConnectionError: no route {SHOWN}" in done.err
    assert cli("threads", "schemakit.db", "--json").json[0]["thread"] in resume_command(done.err)


@pytest.mark.parametrize(
    ("args", "content", "message"),
    [
        ([SHOP], "", "needs an input"),
        ([SHOP, "--thread", "t"], "", "no thread 't'"),
        (["tests.cli.shop:Shop", "hi"], "", "not an agent"),
        (["tests.cli.shop:clerk", "hi"], "", "inherits"),
        ([SHOP, "hi", "--max-steps", 0], "", "--max-steps"),
        (["tests.cli.shop:bare", "hi", "--max-steps-without-progress", 2], "", "Progress"),
        ([SHOP, "hi", "--db", "in.json"], "not a database, though long enough to look like one", "SQLite"),
        ([SHOP, "--input", "in.json"], '{"citty": "x"}', "Did you mean 'city'"),
        ([SHOP, "--input", "in.json"], '{"city": 1}', "city"),
        ([SHOP, "--input", "in.json"], "null", "must hold an object"),
        ([SHOP, "--input", "in.json"], "{", "not valid JSON"),
    ],
)
def test_bad_input_gets_one_line(cli, args, content, message):
    Path("in.json").write_text(content)
    assert message in cli("run", *args).error


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_during_a_blocking_tool_leaves_a_resumable_thread(cli):
    command = [sys.executable, "-m", "schemakit.cli", "run", SHOP, orders(call("note", text="once"), call("wait"))]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not Path("waiting").exists() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            err = process.communicate(timeout=60)[1]
        finally:
            Path("go").touch()
    assert (process.returncode, "Traceback" in err) == (130, False)
    done = cli(*resume_command(err), "--json")
    assert (done.json["output"], done.json["state"]["notes"]) == ("waited", ["once"])
