"""The wall clock, which only the runners read."""

import time


def wall_ms() -> int:
    return time.time_ns() // 1_000_000
