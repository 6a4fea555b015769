"""Notices when what the users of a query want has changed."""
