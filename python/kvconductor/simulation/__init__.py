"""Replays a request trace through the real index and router, over a simple model of the engines."""

from kvconductor.simulation.agents import AgentTraffic
from kvconductor.simulation.engine import EngineModel
from kvconductor.simulation.fleet import STICKY
from kvconductor.simulation.replay import Concurrency, Result, best_case, names_conversations, replay
from kvconductor.simulation.trace import Request, read_trace, without_reuse

__all__ = [
    "STICKY",
    "AgentTraffic",
    "Concurrency",
    "EngineModel",
    "Request",
    "Result",
    "best_case",
    "names_conversations",
    "read_trace",
    "replay",
    "without_reuse",
]
