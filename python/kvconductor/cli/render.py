"""`kvconductor render`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from kvconductor.cli.common import exit_on_error
from kvconductor.errors import InvalidInputError, NotRenderableError

if TYPE_CHECKING:
    from kvconductor.rendering import Renderer, Request

_TOKENS_SHOWN = 6  # on each side of a difference
# A request is a stranger's text, and must not drive the terminal.
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def render(
    model: Annotated[str, typer.Argument(help="The model's folder, or its name on the Hugging Face hub.")],
    file: Annotated[Path, typer.Argument(help="The body of a request, as JSON; - reads standard input.")],
    route: Annotated[
        str | None, typer.Option(help="Such as /v1/messages.", show_default="by the request's fields")
    ] = None,
    chat_template: Annotated[str | None, typer.Option(help="The engine's own, as a path or as text.")] = None,
    chat_template_kwargs: Annotated[str, typer.Option(help="The engine's default ones, as JSON.")] = "{}",
    engine: Annotated[Literal["vllm", "sglang"], typer.Option(help="Whose rules to follow.")] = "vllm",
    engine_url: Annotated[str | None, typer.Option(help="An engine to compare the ids with.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it as JSON.")] = False,
) -> None:
    """Show the text and the token ids that an engine makes of a request.

    Exits with 1 if the engine's ids differ, and with 2 on an error. Sends $KVCONDUCTOR_ENGINE_API_KEY.
    """
    from kvconductor.rendering import Renderer, Request

    with exit_on_error():
        body = _json_object(str(file), sys.stdin.buffer.read() if str(file) == "-" else file.read_bytes())
        request, route = Request(body), route or _route_of(body)
        options: dict[str, Any] = {
            "chat_template_kwargs": _json_object("--chat-template-kwargs", chat_template_kwargs),
            "api_key": os.environ.get("KVCONDUCTOR_ENGINE_API_KEY"),
        }
        try:
            # Without the engine at first, which would take over if it differs.
            renderer = Renderer(model, chat_template, engine, **options)
            report = _compared(renderer, request, route, engine_url)
        except NotRenderableError as reason:
            if engine_url is None:
                raise InvalidInputError(f"{reason}; with --engine-url the engine is asked") from None
            renderer = Renderer(model, chat_template, engine, engine_url, **options)
            report = {
                "not_rendered_here": str(reason),
                "engine_token_ids": _engine_ids(renderer, request, route),
            }
    typer.echo(json.dumps(report) if as_json else _describe(report, renderer).translate(_CONTROL_CHARACTERS))
    raise typer.Exit(0 if report.get("first_difference") is None else 1)


def _json_object(name: str, content: bytes | str) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name}: not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidInputError(f"{name}: expected a JSON object")
    return parsed


def _route_of(body: dict[str, Any]) -> str:
    if "messages" in body:
        return "/v1/messages" if "system" in body else "/v1/chat/completions"
    if "input" in body:
        return "/v1/responses"
    if "prompt" in body:
        return "/v1/completions"
    raise InvalidInputError("body: has no messages, input or prompt")


def _engine_ids(renderer: Renderer, request: Request, route: str) -> list[int]:
    try:
        return list(renderer.ask_engine(request, route).token_ids)
    except NotRenderableError as error:
        raise InvalidInputError(str(error)) from None


def _compared(renderer: Renderer, request: Request, route: str, engine_url: str | None) -> dict[str, Any]:
    from kvconductor.rendering.drift import first_difference

    prompt = renderer.render_here(request, route)
    ours = list(prompt.token_ids)
    report: dict[str, Any] = {
        "text": renderer.text(request, route),
        "token_ids": ours,
        "partial": prompt.partial,
    }
    if engine_url is not None:
        renderer.engine_url = engine_url
        theirs = _engine_ids(renderer, request, route)
        report |= {"engine_token_ids": theirs, "first_difference": first_difference(ours, theirs)}
    return report


def _describe(report: dict[str, Any], renderer: Renderer) -> str:
    ours, theirs = report.get("token_ids"), report.get("engine_token_ids", [])
    if ours is None:
        reason = report["not_rendered_here"]
        return f"Not rendered here: {reason}\n\nThe engine's {len(theirs)} tokens:\n{theirs}"
    lines = [] if report["text"] is None else [report["text"], ""]
    lines += [f"{len(ours)} tokens{', and more that are not known here' * report['partial']}:", str(ours)]
    if (at := report.get("first_difference")) is not None:
        lines += ["", f"The engine has {len(theirs)} tokens, and they differ from token {at} on."]
        for label, ids in (
            ("before", ours[max(at - _TOKENS_SHOWN, 0) : at]),
            ("here", ours[at : at + _TOKENS_SHOWN]),
            ("engine", theirs[at : at + _TOKENS_SHOWN]),
        ):
            spelled = " ".join(f"{number}={renderer.spell(number)!r}" for number in ids)
            lines.append(f"  {label + ':':<8}{spelled or '(nothing)'}")
    elif "first_difference" in report:
        lines += ["", "The engine has the same ids."]
    return "\n".join(lines)
