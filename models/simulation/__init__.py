"""Simulated users, for the demo, tests and benchmarks."""
