"""An OpenAI endpoint in front of engines: a thin layer over `Conductor`, `Renderer` and `Router`."""

from kvconductor.gateway.options import Options
from kvconductor.gateway.service import run

__all__ = ["Options", "run"]
