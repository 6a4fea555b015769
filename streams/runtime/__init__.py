"""Runs tasks under Faust: who owns each partition, and how each batch comes to count exactly once."""
