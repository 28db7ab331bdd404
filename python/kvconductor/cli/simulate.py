"""`kvconductor simulate`."""

import json
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kvconductor.cli.common import exit_on_error

_LOADS = (0.5, 0.75, 1.0)


def simulate(
    trace: Annotated[Path, typer.Argument(help="Requests in Mooncake's JSON Lines format.")],
    policy: Annotated[
        list[str] | None, typer.Option(help="A policy to try; repeatable.", show_default="all")
    ] = None,
    load: Annotated[
        list[float] | None,
        typer.Option(
            help="The share of the fleet that the prompts would fill without a cache; repeatable.",
            show_default=", ".join(map(str, _LOADS)),
        ),
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Workers in the fleet.")] = 8,
    cache_tokens: Annotated[int, typer.Option(min=0, help="Each worker's prefix cache.")] = 2_000_000,
    prefill_rate: Annotated[int, typer.Option(min=1, help="Tokens a worker prefills a second.")] = 10_000,
    decode_ms: Annotated[
        float, typer.Option(min=0, help="Time per output token on the same worker; 0 if others decode.")
    ] = 0,
    reuse: Annotated[bool, typer.Option(help="Without it, no two requests share a block.")] = True,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw the results into this PNG or SVG file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Replay a trace through the real index and router, and compare routing policies."""
    from rich.console import Console
    from rich.progress import Progress

    from kvconductor import simulation
    from kvconductor.coordinator import policies
    from kvconductor.simulation import report

    if plot and plot.suffix.lower() not in (".png", ".svg"):
        raise typer.BadParameter("the name must end in .png or .svg", param_hint="--plot")
    if plot and find_spec("matplotlib") is None:
        raise typer.BadParameter(
            "drawing needs matplotlib, which the `plot` extra installs", param_hint="--plot"
        )
    model = simulation.EngineModel(workers, cache_tokens, prefill_rate, decode_ms)
    loads = list(dict.fromkeys(load or _LOADS))
    with exit_on_error():
        chosen = {name: policies.resolve(name) for name in policy or policies.BY_NAME}
        requests = simulation.read_trace(trace)
        if not reuse:
            requests = simulation.without_reuse(requests)
        with Progress(console=Console(stderr=True), transient=True) as bar:
            advance = partial(
                bar.advance, bar.add_task("Routing", total=len(requests) * len(chosen) * len(loads))
            )
            results = {
                level: {
                    name: simulation.replay(requests, each, level, model, advance)
                    for name, each in chosen.items()
                }
                for level in loads
            }
        best = simulation.best_case(requests, model)
        if as_json:
            rows = [
                {"load": level, "policy": name, **asdict(result)}
                for level, by_policy in results.items()
                for name, result in by_policy.items()
            ]
            typer.echo(
                json.dumps({"engine": asdict(model), "results": rows, "best_case": asdict(best)}, indent=2)
            )
        else:
            Console().print(report.table(results, best))
        if plot:
            report.draw(results, trace.name, plot)
