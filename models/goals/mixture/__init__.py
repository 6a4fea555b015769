"""The default goal method: a mixture of click models, in which each user has one goal and clicks its results.

Start at `method`. Unless a comment says otherwise, this package's priors and margins were tuned together on every other
query of AMBIENT and SemEval-2013, with simulated clicks (see docs/measurements.md).
"""
