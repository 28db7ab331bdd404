"""`kvconductor demo`."""

import contextlib
import math
import signal
from typing import Annotated

import typer

from kvconductor.cli.common import exit_on_error
from kvconductor.settings import Settings


def demo(
    seconds: Annotated[
        float | None, typer.Option(min=0, metavar="N", help="Stop after this long, instead of at Ctrl-C.")
    ] = None,
    engines: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Simulated engines.")] = 4,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="If it is taken, a free one is used.")
    ] = Settings.model_fields["port"].default,
) -> None:
    """Run the server with simulated engines, and show a query and its answer."""
    from kvconductor.demo.show import run

    # So that the server stops with us. A script's background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with exit_on_error(), contextlib.suppress(KeyboardInterrupt):
        run(port, engines, math.inf if seconds is None else seconds)
