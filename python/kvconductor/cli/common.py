"""What several commands share."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from kvconductor import __version__
from kvconductor.errors import InvalidInputError, UnavailableError


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvconductor {__version__}")
        raise typer.Exit


# Typer does not look inside a `type` alias.
Version = Annotated[
    bool, typer.Option("--version", "-V", callback=_print_version, is_eager=True, help="Show the version.")
]


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """One line and status 2 for what the user can put right, instead of a traceback."""
    try:
        yield
    except (InvalidInputError, OSError, UnavailableError) as error:
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from None
