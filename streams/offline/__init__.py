"""Runs that start and finish: replay and the demo."""
