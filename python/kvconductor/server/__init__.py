"""The HTTP service: a thin layer over `Conductor`."""

from kvconductor.server.app import create_app
from kvconductor.server.runner import run

__all__ = ["create_app", "run"]
