"""Assembles a session's events into closed impressions and counters, whatever order the events arrive in."""
