"""goalstream in a program or a notebook, with no server. docs/python.md has examples."""

from importlib.util import find_spec
from pathlib import Path

# The names of our other two packages are common ones, and a user's own module of that name comes first on the path.
for _name in ("models", "streams"):
    _found = find_spec(_name)
    if _found and Path(_found.origin or "").parent != Path(__file__).parent.with_name(_name):
        raise ImportError(f"{_found.origin or _name} hides goalstream's own package `{_name}`: rename it")

from goalstream.state import State, open  # noqa: E402
from streams.errors import GoalstreamError  # noqa: E402

__all__ = ["GoalstreamError", "State", "open"]
