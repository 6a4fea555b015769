"""The goals behind one query."""
