"""Prints saved results as Markdown tables, and draws the headline ratios."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from .figures import Figure, rounded
from .results import Results

_COLOURS = {"16": "#0072b2", "128": "#e69f00"}  # by block size


def markdown(results: Results) -> Iterator[str]:
    yield from (f"- {key.capitalize()}: {value}" for key, value in results.run.items())
    suite = None
    for case, figures in results.cases.items():
        previous, (suite, _, name) = suite, case.partition(".")
        if suite != previous:
            yield f"\n### {suite.capitalize()}\n"
            yield "| Case | Figure | kvconductor | Best peer | Times less | Target | |"
            yield "|---|---|--:|--:|--:|---|---|"
        yield from (f"| {' | '.join([name, *figure.cells()])} |" for figure in figures)


def draw(results: Results, path: Path) -> None:
    """One bar for each block size and each figure with a target against Dynamo, but the tail latencies."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure as Canvas

    rows: dict[str, dict[str, Figure]] = {}
    for case, figures in results.cases.items():
        if case.startswith(("headline.", "core.requests.")) and not case.startswith("headline.tail."):
            for figure in figures:
                if figure.at_least:
                    rows.setdefault(figure.name, {})[case.rpartition(".")[2]] = figure
    if not rows:
        raise SystemExit("these results hold no headline figures to draw")

    canvas = Canvas(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = canvas.subplots()
    for offset, (size, colour) in zip((-0.19, 0.19), _COLOURS.items(), strict=True):
        ratios = {y + offset: row[size].ratio or 0 for y, row in enumerate(rows.values()) if size in row}
        bars = axes.barh(
            list(ratios), list(ratios.values()), 0.36, color=colour, label=f"{size}-token blocks"
        )
        axes.bar_label(bars, [f"{rounded(ratio)}x" for ratio in ratios.values()], padding=3, fontsize=8)
    axes.axvline(1, color="0.3", linewidth=1, linestyle="--", label="level with Dynamo")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Times less than Dynamo needs (longer is better)")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(loc="outside upper right", ncols=3, frameon=False)
    with rc_context({"svg.hashsalt": "kvconductor"}):  # the same results give the same file
        canvas.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benches.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from --json; a later case wins")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="such as docs/images/performance.svg")
    arguments = parser.parse_args()
    results, *later = map(Results.read, arguments.files)
    for more in later:
        if more.run != results.run:
            parser.error(f"the files are from different set-ups: {results.run} and {more.run}")
        results.cases |= more.cases
    print(*markdown(results), sep="\n")
    if arguments.chart:
        draw(results, arguments.chart)


if __name__ == "__main__":
    main()
