"""Encoders, which turn queries and results into vectors whose dot product is their similarity."""
