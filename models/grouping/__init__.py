"""A result list, regrouped by goal."""
