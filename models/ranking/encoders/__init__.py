"""Turns queries and results into vectors whose dot product is their likeness."""
