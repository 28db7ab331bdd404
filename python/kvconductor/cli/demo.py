"""`kvconductor demo`."""

from typing import Annotated

import typer

from kvconductor.cli.common import exit_on_error
from kvconductor.cli.gateway import DEFAULT_PORT, is_free
from kvconductor.settings import Settings


def demo(
    seconds: Annotated[
        float | None,
        typer.Option(min=0, metavar="N", help="Stop this long after the comparison, instead of at Ctrl-C."),
    ] = None,
    engines: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Simulated engines.")] = 4,
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, metavar="N", help="Of the status page; a free one if it is taken."),
    ] = Settings.model_fields["port"].default,
    gateway_port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="Of the OpenAI endpoint; likewise.")
    ] = DEFAULT_PORT,
) -> None:
    """Send chats to simulated engines through the gateway, and show the prefill that it saves."""
    from kvconductor.demo.show import run

    port, gateway_port = (each if is_free("127.0.0.1", each) else 0 for each in (port, gateway_port))
    with exit_on_error():
        run(port, gateway_port, engines, seconds)
