import pytest

from tests.system.cluster import Cluster


@pytest.fixture
def cluster(kafka_address, redis_url, unique, tmp_path):
    with Cluster(kafka_address, redis_url, unique, tmp_path) as cluster:
        yield cluster
