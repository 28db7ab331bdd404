"""Prints saved results as Markdown tables, with the median and the range of the runs, and draws them."""

import argparse
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import median

from .figures import Figure, rounded
from .results import Results

_COLOURS = {"16": "#0072b2", "128": "#e69f00"}  # by block size


def markdown(results: Results) -> Iterator[str]:
    yield from (f"- {key.capitalize()}: {value}" for key, value in results.run.items())
    for suite, rows in groupby(results.rows().items(), key=lambda row: row[0][0].partition(".")[0]):
        yield f"\n### {suite.capitalize()}\n"
        yield "| Case | Figure | kvconductor | Best peer | Times better | Runs |"
        yield "|---|---|--:|--:|--:|--:|"
        for (case, name), runs in rows:
            yield f"| {' | '.join([case.partition('.')[2], name, *_cells(runs), str(len(runs))])} |"


def _cells(runs: Sequence[Figure]) -> list[str]:
    """The range is shown for the ratio or, without a peer, for our own figure."""
    ours, unit = [run.ours for run in runs], runs[0].unit
    if not (ratios := _ratios(runs)):
        return [f"{rounded(median(ours))} {unit}{_range(ours)}", "", ""]
    peer = median(run.peer for run in runs if run.peer is not None)
    return [
        f"{rounded(median(ours))} {unit}",
        f"{rounded(peer)} {unit}",
        f"{rounded(median(ratios))}{_range(ratios)}",
    ]


def _ratios(runs: Sequence[Figure]) -> list[float]:
    return [run.ratio for run in runs if run.ratio is not None]


def _range(values: Sequence[float]) -> str:
    return f" ({rounded(min(values))} to {rounded(max(values))})" if len(values) > 1 else ""


def draw(results: Results, path: Path) -> None:
    """One bar for each block size and each headline figure against Dynamo, but the tail latencies."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Canvas

    rows: dict[str, dict[str, float]] = {}
    for (case, name), runs in results.rows().items():
        if case.startswith("headline.") and not case.startswith("headline.tail.") and runs[0].at_least:
            rows.setdefault(name, {})[case.rpartition(".")[2]] = median(_ratios(runs))
    if not rows:
        raise SystemExit("these results hold no headline figures to draw")

    canvas = Canvas(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    for offset, (size, colour) in zip((-0.19, 0.19), _COLOURS.items(), strict=True):
        ratios = {y + offset: row[size] for y, row in enumerate(rows.values()) if size in row}
        bars = axes.barh(
            list(ratios), list(ratios.values()), 0.36, color=colour, label=f"{size}-token blocks"
        )
        axes.bar_label(bars, [f"{rounded(ratio)}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="0.3", linewidth=1, linestyle="--", label="level with Dynamo")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Times faster, or smaller, than Dynamo")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(loc="outside upper right", ncols=3, frameon=False)
    with rc_context({"svg.hashsalt": "kvconductor"}):  # the same results give the same file
        canvas.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benches.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from --json; their runs add up")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="also draw the headline ratios")
    arguments = parser.parse_args()
    results, *later = map(Results.read, arguments.files)
    for more in later:
        if more.run != results.run:
            parser.error(f"the files are from different set-ups: {results.run} and {more.run}")
        for case, figures in more.cases.items():
            results.cases.setdefault(case, []).extend(figures)
    print(*markdown(results), sep="\n")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
