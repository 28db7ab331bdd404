"""From the body of a request to the token ids that the engine will compute for it."""

from kvconductor._core import Request
from kvconductor.rendering.renderer import ROUTES, Renderer

__all__ = ["ROUTES", "Renderer", "Request"]
