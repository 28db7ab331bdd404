"""The embeddable conductor: registrations, their streams, snapshots and replication around one index."""

from kvconductor.conductor.conductor import Conductor
from kvconductor.conductor.health import Health

__all__ = ["Conductor", "Health"]
