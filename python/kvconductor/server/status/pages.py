"""The two web pages. Each is one response that holds no data and may load nothing but this server's JSON."""

import base64
import functools
import hashlib
from collections.abc import Mapping
from importlib import resources
from string import Template

from fastapi.responses import HTMLResponse

NAMES = {"/": "status", "/docs": "api"}


def response(path: str, status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    html, policy = _assemble(NAMES[path])
    return HTMLResponse(html, status, {"content-security-policy": policy, **(headers or {})})


@functools.cache
def _assemble(name: str) -> tuple[str, str]:
    def read(file: str) -> str:
        return resources.files(__package__).joinpath("web", file).read_text(encoding="utf-8")

    style, script = read("page.css"), read("page.js") + read(f"{name}.js")
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; style-src {_source(style)}; "
        f"script-src {_source(script)}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return Template(read("page.html")).substitute(style=style, script=script), policy


def _source(inline: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
