"""One user's events, joined into pages and judged as satisfied or not."""
