"""Prints the body of `GET /status`."""

from typing import Any

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

_FIRST_ROWS = 20
_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}


def print_report(report: dict[str, Any], *, every_worker: bool) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(_text(report["verdict"], f"bold {_COLOURS[report['health']]}"))
    console.print(_requests(report["gateway"]) if "gateway" in report else _traffic(report["recent"]))
    for finding in report["findings"]:
        console.print()
        console.print(_text(f"{finding['severity']}: {finding['title']}", _COLOURS[finding["severity"]]))
        console.print(Padding.indent(_text(finding["remedy"]), 2))
        if subjects := finding["subjects"]:
            more = finding["count"] - len(subjects)
            names = ", ".join(subjects) + (f" and {more} more" if more else "")
            console.print(Padding.indent(_text(names, "dim"), 2))
    workers = report["workers"]
    shown = workers if every_worker else workers[:_FIRST_ROWS]
    if shown:
        console.print(_table(shown))
    if len(shown) < len(workers):
        console.print(f"{len(workers) - len(shown)} more; --all lists them.")


def _text(text: str, style: str = "") -> Text:
    """A user's name for something must not steer the terminal."""
    return Text("".join(each if each.isprintable() else ascii(each)[1:-1] for each in text), style)


def _traffic(recent: dict[str, Any]) -> str:
    if recent["hit_rate"] is None:
        return "No query was answered in the last minute."
    return (
        f"Last minute: {recent['queries_per_second']:,.1f} queries a second, {recent['hit_rate']:.0%} hit "
        f"({recent['token_hit_rate'] or 0:.0%} of tokens), "
        f"mean {(recent['mean_seconds'] or 0) * 1e6:,.0f} µs in the index."
    )


def _requests(gateway: dict[str, Any]) -> str:
    recent = gateway["recent"]
    figures = [f"{recent['requests_per_second']:,.1f} requests a second", f"{recent['failures']:,} failed"]
    if recent["first_token_seconds"] is not None:
        figures.append(f"first token after {recent['first_token_seconds'] * 1000:,.0f} ms")
    if recent["actual_hit_rate"] is not None:
        figures.append(f"{recent['actual_hit_rate']:.0%} of prompt tokens cached")
    return (
        f"{gateway['engines_up']} of {gateway['engines']} engines up, "
        f"{gateway['open_requests']:,} requests open. Last minute: {', '.join(figures)}."
    )


def _table(workers: list[dict[str, Any]]) -> Table:
    table = Table(
        *(Column(heading, overflow="fold") for heading in ("Worker", "Model")),
        *(Column(heading, justify="right") for heading in ("Device", "CPU", "Disk")),
        "Stream",
        *(Column(heading, justify="right") for heading in ("Gaps", "Skipped")),
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for worker in workers:
        streams = worker["streams"]
        table.add_row(
            _text(worker["name"]),
            _text(worker["model_name"]),
            *(f"{worker['blocks'][tier]:,}" for tier in ("npu", "cpu", "disk")),
            Text("\n").join(_text(each["summary"], _COLOURS[each["health"]]) for each in streams)
            or "fed over HTTP",
            "\n".join(f"{each['gaps']:,}" for each in streams),
            "\n".join(f"{sum(each['skipped'].values()):,}" for each in streams),
        )
    return table
