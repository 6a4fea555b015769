"""A result list, reordered for one session."""
