"""The command line. Each command imports what it needs when it runs, so that all of them start quickly."""

import typer

from kvconductor.cli import config
from kvconductor.cli.common import Version
from kvconductor.cli.demo import demo
from kvconductor.cli.gateway import gateway
from kvconductor.cli.render import render
from kvconductor.cli.serve import serve
from kvconductor.cli.simulate import simulate
from kvconductor.cli.status import status


def main() -> None:
    app = _new_app()
    app.callback()(_overview)
    for command in (gateway, serve, demo, status, render, simulate):
        app.command()(command)
    app.add_typer(config.app, name="config")
    app(prog_name="kvconductor")


def serve_main() -> None:
    """`kv-conductor`, the name that upstream's deployment scripts start."""
    app = _new_app()
    app.command()(serve)
    app()


def _new_app() -> typer.Typer:
    # Typer's tracebacks can show local variables, and with them tokens.
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _overview(version: Version = False) -> None:
    """Tells an LLM coordinator how much of a prompt each worker has cached, and on which tier."""
