"""Breaks a real deployment under load, and compares what it ends with against a clean run."""
