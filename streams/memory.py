"""How much memory this process has."""

import psutil


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
