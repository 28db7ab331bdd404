"""How a package above this one, such as the gateway, runs in the server's process."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from prometheus_client import Metric

from kvconductor.server.status.findings import Check
from kvconductor.server.transport.server import HttpServer


class Extension(Protocol):
    """Its methods are called on a worker thread."""

    @property
    def name(self) -> str:
        """The key of its section in `GET /status`."""

    @property
    def server(self) -> HttpServer:
        """Its own port. It shares the conductor's event loop, and is the first to stop."""

    def section(self) -> Mapping[str, Any]: ...

    def findings(self) -> Iterable[tuple[Check, str]]:
        """Each check that fails, once for each subject that fails it."""

    def collect(self) -> Iterable[Metric]:
        """What it adds to `GET /metrics`."""
