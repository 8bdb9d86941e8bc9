"""Fitting the bundled constants to benchmarks/measurements."""
