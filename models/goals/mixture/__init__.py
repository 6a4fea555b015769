"""The default goal method: River's clusters of sessions, reviewed by a mixture of click models.

Start at `method`. Unless a comment says otherwise, this package's priors were tuned together on every other query of
AMBIENT and SemEval-2013, with simulated clicks (see docs/measurements.md). The last choice among nearly equal settings
of the text prior looked at all of their queries.
"""
