"""Benchmarks of kvconductor beside its peers. README.md gives the method."""
