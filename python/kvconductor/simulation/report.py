"""Results as a table and as a picture."""

from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.table import Table

from kvconductor.simulation.replay import Concurrency, Result

type Results = Mapping[float | Concurrency, Mapping[str, Result]]
"""By load, then by policy."""


def level(load: float | Concurrency) -> tuple[str, float]:
    """The kind of a load, and its size."""
    return ("concurrency", load.requests) if isinstance(load, Concurrency) else ("load", load)


def table(results: Results, best: Result, *, with_refusals: bool) -> Table:
    kind, _ = level(next(iter(results)))
    caption = "Simulated. Times to first token are in seconds."
    table = Table(box=box.SIMPLE_HEAD, caption=caption, collapse_padding=True, pad_edge=False)
    table.add_column("Open" if kind == "concurrency" else "Load")
    table.add_column("Policy")
    for heading in ["Hit rate", "Imbalance", "Mean", "p50", "p90", "p99"] + ["Refusals"] * with_refusals:
        table.add_column(heading, justify="right")
    for load, by_policy in results.items():
        for policy, result in by_policy.items():
            table.add_row(
                f"{level(load)[1]:g}", policy, *_cells(result), *[str(result.refusals)] * with_refusals
            )
        table.add_section()
    table.add_row("", "best case", *_cells(best))
    return table


def _cells(result: Result) -> list[str]:
    times = (result.mean_ttft, result.p50_ttft, result.p90_ttft, result.p99_ttft)
    return [f"{result.hit_rate:.1%}", f"{result.imbalance:.2f}", *(f"{seconds:.2f}" for seconds in times)]


def draw(results: Results, title: str, path: Path) -> None:
    """One panel for each measure, against load."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter, PercentFormatter

    measures = {
        "hit_rate": "Hit rate",
        "imbalance": "Imbalance (busiest / mean)",
        "mean_ttft": "Mean time to first token, s",
        "p99_ttft": "p99 time to first token, s",
    }
    loads = sorted(results, key=level)
    kind, sizes = level(loads[0])[0], [level(load)[1] for load in loads]
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    figure.suptitle(f"{title} (simulated)", parse_math=False)
    for axes, (measure, label) in zip(figure.subplots(1, len(measures)), measures.items(), strict=True):
        for policy in results[loads[0]]:
            axes.plot(sizes, [getattr(results[load][policy], measure) for load in loads], "o-", label=policy)
        axes.set(title=label, xlabel=kind.capitalize(), xticks=sizes)
        axes.grid(alpha=0.3)
        if measure == "hit_rate":
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        elif measure.endswith("ttft"):
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=8, frameon=False)
    figure.savefig(path, dpi=100)
