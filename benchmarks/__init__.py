"""Every figure for speed and memory, each beside its baseline from the same run."""
