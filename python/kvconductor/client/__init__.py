"""`Conductor`'s methods, results and errors, over HTTP."""

from kvconductor.client.asynchronous import AsyncClient
from kvconductor.client.blocking import Client
from kvconductor.client.process import ServerProcess, start_server

__all__ = ["AsyncClient", "Client", "ServerProcess", "start_server"]
