"""Answers computed from stored state, shared by HTTP, the demo and shadow mode."""
