"""`kvconductor status`."""

import json
import ssl
from pathlib import Path
from typing import Annotated

import typer

from kvconductor.cli.common import exit_on_error
from kvconductor.settings import Settings


def status(
    url: Annotated[
        str, typer.Argument(help="The conductor's address.")
    ] = f"http://{Settings().host}:{Settings().port}",
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
    every_worker: Annotated[bool, typer.Option("--all", help="List every worker of a large fleet.")] = False,
    ca_certs: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Authorities to trust for HTTPS.")
    ] = None,
) -> None:
    """Show a conductor's workers, streams and hit rate, and what is wrong.

    Exits with 1 if there is a finding, and with 2 if there is no answer. Sends $KVCONDUCTOR_TOKEN.
    """
    from kvconductor.cli.terminal import print_report
    from kvconductor.client import Client

    with exit_on_error():
        tls = ssl.create_default_context(cafile=ca_certs) if ca_certs else None
        with Client(url if "://" in url else f"http://{url}", tls=tls) as client:
            report = client.status()
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        print_report(report, every_worker=every_worker)
    raise typer.Exit(1 if report["findings"] else 0)
