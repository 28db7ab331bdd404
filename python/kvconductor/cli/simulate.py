"""`kvconductor simulate`."""

import json
import logging
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kvconductor.cli.common import exit_on_error

_LOADS = (0.5, 0.75, 1.0)


def _agent_option(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel="Agent traffic, in place of a trace")


def simulate(
    trace: Annotated[
        Path | None, typer.Argument(help="Requests in Mooncake's or Qwen-Bailian's JSON Lines format.")
    ] = None,
    tokens_per_id: Annotated[
        int | None, typer.Option(min=1, help="Tokens per id of the trace.", show_default="from its lengths")
    ] = None,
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
    concurrency: Annotated[
        list[int] | None, typer.Option(help="In place of --load, keep so many requests open; repeatable.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, help="Workers in the fleet.")] = 8,
    failing_workers: Annotated[int, typer.Option(min=0, help="So many of them refuse every request.")] = 0,
    routers: Annotated[int, typer.Option(min=1, help="Routers, which share no bookings.")] = 1,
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
    agents: Annotated[bool, _agent_option("Make up chats that share a header.")] = False,
    chats: Annotated[int, _agent_option("Chats in all.")] = 400,
    at_once: Annotated[int, _agent_option("Chats under way at any time.")] = 100,
    turns: Annotated[int, _agent_option("Mean requests in a chat.")] = 8,
    headers: Annotated[int, _agent_option("Different headers.")] = 1,
    header_tokens: Annotated[int, _agent_option("The length of a header.")] = 6000,
    first_tokens: Annotated[int, _agent_option("Mean length of a chat's first message.")] = 2000,
    turn_tokens: Annotated[int, _agent_option("Mean tokens that each later turn adds.")] = 500,
    seed: Annotated[int, _agent_option("Another seed gives other chats.")] = 0,
) -> None:
    """Replay a trace or agent traffic through the real index and router, and compare routing policies."""
    from rich.console import Console
    from rich.progress import Progress

    from kvconductor import simulation
    from kvconductor.coordinator import policies
    from kvconductor.simulation import report

    if agents == (trace is not None):
        raise typer.BadParameter("give either a trace or --agents")
    if load and concurrency:
        raise typer.BadParameter("give either --load or --concurrency")
    if plot:
        _check_drawable(plot)
    logging.getLogger("kvconductor.coordinator").setLevel(logging.ERROR)  # Failures here are made up.
    model = simulation.EngineModel(workers, cache_tokens, prefill_rate, decode_ms, failing_workers)
    levels: list[float | simulation.Concurrency] = [*map(simulation.Concurrency, concurrency or ())]
    loads = dict.fromkeys(levels or load or _LOADS)
    with exit_on_error():
        for name in policy or ():
            if name != simulation.STICKY:
                policies.resolve(name)
        if trace:
            requests = simulation.read_trace(trace, tokens_per_id)
        else:
            requests = simulation.AgentTraffic(
                chats=chats,
                at_once=at_once,
                turns=turns,
                headers=headers,
                header_tokens=header_tokens,
                first_tokens=first_tokens,
                turn_tokens=turn_tokens,
                seed=seed,
            ).trace()
        if not reuse:
            requests = simulation.without_reuse(requests)
        baselines = [simulation.STICKY] if simulation.names_conversations(requests) else []
        names = dict.fromkeys(policy or [*policies.BY_NAME, *baselines])
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Routing", total=len(requests) * len(names) * len(loads))
            run = partial(
                simulation.replay,
                requests,
                model=model,
                on_request=partial(bar.advance, task),
                routers=routers,
            )
            results: report.Results = {level: {name: run(name, level) for name in names} for level in loads}
        best = simulation.best_case(requests, model)
        if as_json:
            rows = [
                dict([report.level(level)], policy=name, **asdict(result))
                for level, by_policy in results.items()
                for name, result in by_policy.items()
            ]
            setup = {"engine": asdict(model), "routers": routers, "tokens_per_id": requests[0].tokens_per_id}
            typer.echo(json.dumps({**setup, "results": rows, "best_case": asdict(best)}, indent=2))
        else:
            Console().print(report.table(results, best, with_refusals=failing_workers > 0))
        if plot:
            report.draw(results, trace.name if trace else "Agent traffic", plot)


def _check_drawable(plot: Path) -> None:
    if plot.suffix.lower() not in (".png", ".svg"):
        raise typer.BadParameter("the name must end in .png or .svg", param_hint="--plot")
    if find_spec("matplotlib") is None:
        raise typer.BadParameter(
            "drawing needs matplotlib, which the `plot` extra installs", param_hint="--plot"
        )
