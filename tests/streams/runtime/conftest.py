from contextlib import closing

import pytest

from streams.state.sqlite import SqliteStore
from tests.streams.runtime.rig import Rig


@pytest.fixture
def rig():
    with closing(SqliteStore(None)) as store:
        yield Rig(store)
