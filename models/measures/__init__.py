"""Measures the quality of goals, groupings and rankings, for `goalstream evaluate`."""
