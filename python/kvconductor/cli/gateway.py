"""`kvconductor gateway`."""

import json
import logging
import re
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kvconductor.cli.common import exit_on_error
from kvconductor.errors import InvalidInputError
from kvconductor.settings import Settings

DEFAULT_PORT = 8080
_FOR_ONE_MODEL = re.compile(r"([\w./:@-]+)=(.+)")


def _option(name: str, meaning: str, metavar: str = "N", **checks: Any) -> Any:
    variable = "KVCONDUCTOR_GATEWAY_" + name.upper().replace("-", "_")
    return typer.Option(
        f"--{name}", help=meaning, metavar=metavar, envvar=variable, show_envvar=False, **checks
    )


def _port(name: str, meaning: str) -> Any:
    return _option(name, meaning, min=0, max=65535)


def _file(name: str, meaning: str) -> Any:
    return _option(name, meaning, "FILE", exists=True, dir_okay=False)


def gateway(
    urls: Annotated[
        list[str],
        typer.Argument(
            metavar="URL...",
            envvar="KVCONDUCTOR_GATEWAY_URLS",
            show_envvar=False,
            help="vLLM or SGLang servers. A host name stands for all of its addresses.",
        ),
    ],
    host: Annotated[str, _option("host", "Address of the OpenAI endpoint.", "TEXT")] = "127.0.0.1",
    port: Annotated[int, _port("port", "Its port.")] = DEFAULT_PORT,
    tokenizer: Annotated[
        list[str] | None,
        _option("tokenizer", "Folder or hub name, in place of what the engines say.", "[MODEL=]PATH"),
    ] = None,
    chat_template: Annotated[
        list[str] | None, _option("chat-template", "The engines' --chat-template.", "[MODEL=]FILE")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, _option("chat-template-kwargs", "The engines' --default-chat-template-kwargs.", "JSON")
    ] = None,
    chat_template_content_format: Annotated[
        Literal["auto", "string", "openai"],
        _option("chat-template-content-format", "The engines' flag: auto, string or openai.", "TEXT"),
    ] = "auto",
    exclude_tools_when_tool_choice_none: Annotated[
        bool, _option("exclude-tools-when-tool-choice-none", "If the engines have this flag.", "")
    ] = False,
    engine_api_key: Annotated[
        str | None,
        _option("engine-api-key", "For the gateway's own questions. Clients bring their own.", "TEXT"),
    ] = None,
    events_port: Annotated[
        int | None, _port("events-port", "KV event port of a vLLM that has no /kv_event_sources.")
    ] = None,
    replay_port: Annotated[int | None, _port("replay-port", "Its replay port.")] = None,
    explain: Annotated[
        bool, _option("explain", "Name the worker and the predicted hit in each reply's headers.", "")
    ] = False,
    max_body_bytes: Annotated[int, _option("max-body-bytes", "Largest request body.", min=1)] = 64 << 20,
    max_connections: Annotated[int, _option("max-connections", "Most client connections.", min=1)] = 32_768,
    drain_secs: Annotated[
        int, _option("drain-secs", "How long open requests may go on after SIGTERM.", min=0)
    ] = 120,
    ssl_certfile: Annotated[Path | None, _file("ssl-certfile", "Certificate chain; turns HTTPS on.")] = None,
    ssl_keyfile: Annotated[Path | None, _file("ssl-keyfile", "Private key of the certificate.")] = None,
    conductor_host: Annotated[
        str | None, _option("conductor-host", "Address of the status page and metrics; 127.0.0.1.", "TEXT")
    ] = None,
    conductor_port: Annotated[
        int | None, _port("conductor-port", "Their port; 13333, or a free one if that is taken.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="TOML file of the conductor's settings.")
    ] = None,
) -> None:
    """Serve OpenAI's API in front of engines, and send each request to the one that has its prefix cached.

    Each flag is also a variable: --port is KVCONDUCTOR_GATEWAY_PORT.
    """
    with exit_on_error():
        settings = Settings.load(config, host=conductor_host, port=conductor_port)
        if "port" not in settings.model_fields_set and not is_free(settings.host, settings.port):
            settings = settings.model_copy(update={"port": 0})
        logging.basicConfig(
            level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
        )
        from kvconductor.gateway import Options, run

        templates = _by_model(chat_template)
        for path in templates.values():
            if not Path(path).is_file():
                raise InvalidInputError(f"--chat-template: {path} is no file")
        options = Options(
            urls=urls,
            host=host,
            port=port,
            tokenizers=_by_model(tokenizer),
            chat_templates=templates,
            rendering={
                "chat_template_kwargs": _json_object(chat_template_kwargs),
                "chat_template_content_format": chat_template_content_format,
                "exclude_tools_when_tool_choice_none": exclude_tools_when_tool_choice_none,
            },
            engine_api_key=_key(engine_api_key),
            events_port=events_port,
            replay_port=replay_port,
            explain=explain,
            max_body_bytes=max_body_bytes,
            max_connections=max_connections,
            drain_secs=drain_secs,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
        )
        run(options, settings)


def is_free(host: str, port: int) -> bool:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError:
        return False
    return True


def _by_model(values: list[str] | None) -> dict[str, str]:
    """A value that names no model is under the empty name."""
    paths = {}
    for value in values or ():
        named = None if Path(value).exists() else _FOR_ONE_MODEL.fullmatch(value)
        paths[named[1] if named else ""] = named[2] if named else value
    return paths


def _json_object(text: str | None) -> dict[str, Any] | None:
    try:
        value = json.loads(text) if text else None
    except ValueError as error:
        raise InvalidInputError(f"--chat-template-kwargs: not JSON: {error}") from None
    if not isinstance(value, dict | None):
        raise InvalidInputError("--chat-template-kwargs: must be a JSON object")
    return value


def _key(text: str | None) -> str | None:
    key = (text or "").strip()  # a secret made from a file ends in a newline
    if not (key.isascii() and key.isprintable()):
        raise InvalidInputError("--engine-api-key: must be printable ASCII")
    return key or None
