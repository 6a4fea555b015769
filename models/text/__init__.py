"""Turns titles and snippets into terms, vectors and clusters."""
