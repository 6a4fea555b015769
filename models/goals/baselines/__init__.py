"""Clustering algorithms on weighted rows of a matrix. They know nothing of searches."""
