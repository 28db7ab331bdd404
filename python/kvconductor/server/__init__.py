"""The HTTP service: a thin layer over `Conductor`."""

from kvconductor.server.app import create_app
from kvconductor.server.extension import Extension
from kvconductor.server.runner import run
from kvconductor.server.status.findings import Check
from kvconductor.server.transport.limits import Limits
from kvconductor.server.transport.server import HttpServer, listen

__all__ = ["Check", "Extension", "HttpServer", "Limits", "create_app", "listen", "run"]
