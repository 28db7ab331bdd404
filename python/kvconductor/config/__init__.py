"""A MindIE-Motor coordinator's configuration: reading it, and bringing older layouts up to date."""

from kvconductor.config.files import migrate_file
from kvconductor.config.migration import Migration, migrate
from kvconductor.config.models import AffinityConfig, ConductorConfig

__all__ = ["AffinityConfig", "ConductorConfig", "Migration", "migrate", "migrate_file"]
