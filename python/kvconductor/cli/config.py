"""`kvconductor config`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from kvconductor.cli.common import exit_on_error

app = typer.Typer(help="Work with a MindIE-Motor coordinator's configuration.", no_args_is_help=True)


@app.command()
def migrate(
    file: Annotated[Path, typer.Argument(help="The coordinator's JSON file.")],
    write: Annotated[bool, typer.Option("--write", help="Update FILE too, keeping a backup.")] = False,
) -> None:
    """Print the resolved kv_conductor_config as one JSON object."""
    from kvconductor.config import migrate_file

    with exit_on_error():
        migration = migrate_file(file, write=write)
    for notice in migration.notices:
        typer.echo(f"notice: {notice}", err=True)
    typer.echo(json.dumps(migration.config.model_dump(), indent=2))
