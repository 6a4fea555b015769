"""Where state is kept: one contract, on SQLite and on Redis."""
