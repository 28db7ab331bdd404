"""`kvconductor serve`, with one flag for each field of `Settings`."""

import gc
import inspect
import logging
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from kvconductor.cli.common import Version, exit_on_error
from kvconductor.settings import Settings

_SHORT_FLAGS = {"port": ("-p",)}


def serve(
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="TOML file of settings.")] = None,
    version: Version = False,
    **flags: Any,
) -> None:
    """Run the HTTP service.

    Each flag is also a KVCONDUCTOR_* variable and a key of the TOML file, in that order of precedence.
    """
    with exit_on_error():
        settings = Settings.load(config, **flags)
        logging.basicConfig(
            level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
        )
        gc.disable()  # collecting among the new modules would take a tenth of the start
        from kvconductor.server import run

        gc.freeze()
        gc.enable()
        run(settings)


def _bare(annotation: Any) -> Any:
    """The type behind an alias, without its constraints."""
    value = annotation.__value__ if isinstance(annotation, TypeAliasType) else annotation
    return get_args(value)[0] if get_origin(value) is Annotated else value


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Its default is None, for "not given", and its value stays text for `Settings` to check."""
    dashed = name.replace("_", "-")
    annotation = _bare(field.annotation)
    is_switch = annotation is bool
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    option = typer.Option(
        None,
        f"--{dashed}/--no-{dashed}" if is_switch else f"--{dashed}",
        *_SHORT_FLAGS.get(name, ()),
        help=field.description + (f" One of: {', '.join(choices)}." if choices else ""),  # type: ignore[operator]
        metavar="" if is_switch else "N" if annotation in (int, float) else "TEXT",
        show_default=field.default is not None and str(field.default).lower(),
    )
    kind = bool if is_switch else str
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind)


serve.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *(each for each in inspect.signature(serve).parameters.values() if each.name != "flags"),
        *(_flag(name, field) for name, field in Settings.model_fields.items() if name != "registrations"),
    ]
)
