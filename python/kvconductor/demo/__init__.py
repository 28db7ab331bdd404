"""The real gateway in front of simulated engines, which the tests and the benchmarks use too."""
