"""Replays a request trace through the real index and router, over a simple model of the engines."""

from kvconductor.simulation.engine import EngineModel
from kvconductor.simulation.replay import Result, best_case, replay
from kvconductor.simulation.trace import Request, read_trace, without_reuse

__all__ = ["EngineModel", "Request", "Result", "best_case", "read_trace", "replay", "without_reuse"]
