"""Simulated users through the real pipeline: as a report, or live."""
