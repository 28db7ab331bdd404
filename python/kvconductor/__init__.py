"""Tells an LLM coordinator how much of a prompt each worker has cached, and on which tier."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvconductor._core import Match, Matches, __version__, block_hashes
from kvconductor.errors import (
    InvalidInputError,
    LimitExceededError,
    NotRenderableError,
    UnavailableError,
    UnknownInstanceError,
    UnknownModelError,
)

__all__ = [
    "AsyncClient",
    "AsyncRouter",
    "Client",
    "Conductor",
    "ConductorConfig",
    "FleetRegistrar",
    "Instance",
    "InvalidInputError",
    "LimitExceededError",
    "Match",
    "Matches",
    "NotRenderableError",
    "Prompt",
    "Registration",
    "Renderer",
    "Router",
    "Settings",
    "UnavailableError",
    "UnknownInstanceError",
    "UnknownModelError",
    "__version__",
    "block_hashes",
    "migrate",
    "start_server",
]

if TYPE_CHECKING:
    from kvconductor._common.prompt import Prompt
    from kvconductor._common.registration import Registration
    from kvconductor.client import AsyncClient, Client, start_server
    from kvconductor.conductor import Conductor
    from kvconductor.config import ConductorConfig, migrate
    from kvconductor.coordinator import AsyncRouter, FleetRegistrar, Instance, Router
    from kvconductor.rendering import Renderer
    from kvconductor.settings import Settings
else:
    # Imported on first use, so that a process pays only for the part that it needs.
    _MODULES = {
        **dict.fromkeys(("AsyncClient", "Client", "start_server"), "client"),
        **dict.fromkeys(("AsyncRouter", "FleetRegistrar", "Instance", "Router"), "coordinator"),
        **dict.fromkeys(("ConductorConfig", "migrate"), "config"),
        "Conductor": "conductor",
        "Prompt": "_common.prompt",
        "Registration": "_common.registration",
        "Renderer": "rendering",
        "Settings": "settings",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
