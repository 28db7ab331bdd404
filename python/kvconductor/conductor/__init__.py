"""The embeddable conductor: registrations, their streams, snapshots and replication around one index."""

from kvconductor.conductor.conductor import Conductor

__all__ = ["Conductor"]
