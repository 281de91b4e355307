"""`threads` and `inspect`: reports as tables."""

from collections.abc import Iterator
from typing import Any

from schemakit.cli.reports import Report
from schemakit.cli.terminal import Screen, as_json, one_line, usage_line

_BOOKKEEPING = {"run_record", "step_count", "usage"}
_SIGNS = {"set": "=", "added": "+", "updated": "|=", "removed": "removed"}
_WIDTH = 200


def print_threads(screen: Screen, summaries: list[Report]) -> None:
    rows = [
        (
            each["thread"],
            each["status"],
            _time(each["updated"]),
            len(each["pending"]) or "",
            usage_line(each["usage"]),
            one_line(", ".join(f"{key}={value}" for key, value in each["metadata"].items()), _WIDTH),
        )
        for each in summaries
    ]
    screen.table("Threads", ("thread", "status", "updated (UTC)", "pauses", "usage", "metadata"), rows)


def print_report(screen: Screen, title: str, report: Report) -> None:
    rows = [
        (step["step"], "\n".join(step["authors"]), "\n".join(_lines(step, previous)))
        for previous, step in zip([None, *report["steps"]], report["steps"], strict=False)
    ]
    for task in report["unfinished_step"]:
        writes = (_line(name, "<-", value) for name, value in task["writes"].items() if name not in _BOOKKEEPING)
        rows.append(("next", task["author"], "\n".join(writes)))
    screen.table(f"{title}: {report['status']}; {usage_line(report['usage'])}", ("step", "by", "changes"), rows)
    for error in report["errors"]:
        screen.line(f"Failed with {one_line(error)}", "red")
    if pauses := [(p["id"], " > ".join(p["path"]), as_json(p["value"])) for p in report["pending"]]:
        screen.table("Pending pauses", ("id", "asked by", "value"), pauses)
    for child in report["children"]:
        label = ":".join(filter(None, [child["child"], child["key"]]))
        print_report(screen, f"{title} > {label}", child)


def _lines(step: Report, previous: Report | None) -> Iterator[str]:
    if previous and previous["version"] != step["version"]:
        yield f"(includes the migration from version {previous['version']} to {step['version']})"
    for name, change in step["changes"].items():
        [(operation, value)] = change.items()
        if name in _BOOKKEEPING or (previous is None and not value):  # The first step sets every default.
            continue
        writers = [author for author, fields in step["authors"].items() if name in fields]
        by = f"  (by {', '.join(writers)})" if writers and len(step["authors"]) > 1 else ""
        if name == "messages" and isinstance(value, list) and all(isinstance(each, dict) for each in value):
            yield from (f"{name} {_SIGNS[operation]} {one_line(_message(each), _WIDTH)}" for each in value)
        else:
            yield f"{name} removed" if operation == "removed" else _line(name, _SIGNS[operation], value) + by


def _line(name: str, sign: str, value: Any) -> str:
    return f"{name} {sign} {one_line(as_json(value), _WIDTH)}"


def _message(message: Report) -> str:
    who = " ".join(str(message[key]) for key in ("type", "name") if message.get(key))
    content = message.get("content", "")
    calls = [f"{call.get('name')}({as_json(call.get('args'))})" for call in message.get("tool_calls") or ()]
    return " ".join([f"{who}:", content if isinstance(content, str) else as_json(content), *calls])


def _time(stamp: str) -> str:
    return stamp[:19].replace("T", " ")
