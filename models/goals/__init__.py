"""Finds the goals behind each query: sets of results that the same users want.

`learner` holds many queries and `query` one. A goal method (see `method`) clusters a query's clicks, `describe` turns
the clusters into goals, and `view` is what serving reads.
"""
