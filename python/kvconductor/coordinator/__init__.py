"""What a coordinator needs besides a conductor: registering its fleet, and choosing a worker."""

from kvconductor._core import Load
from kvconductor.coordinator import policies
from kvconductor.coordinator.instances import Endpoint, Instance, registrations_for
from kvconductor.coordinator.leases import Lease
from kvconductor.coordinator.policies import Policy
from kvconductor.coordinator.registrar import FleetRegistrar, Reconciliation
from kvconductor.coordinator.router import AsyncRouter, Router
from kvconductor.coordinator.stats import RouterStats, WorkerStats

__all__ = [
    "AsyncRouter",
    "Endpoint",
    "FleetRegistrar",
    "Instance",
    "Lease",
    "Load",
    "Policy",
    "Reconciliation",
    "Router",
    "RouterStats",
    "WorkerStats",
    "policies",
    "registrations_for",
]
