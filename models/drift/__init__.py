"""Notices when what a query's users want has changed, and when an app's click data has gone wrong.

For goals, start at `monitor`: it feeds the `trackers`, each of which runs a `detector`. `quality` stands alone.
"""
