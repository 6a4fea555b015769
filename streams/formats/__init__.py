"""From bytes to validated events."""
