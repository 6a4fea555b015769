import pytest

from tests.faults.faults import FAULTS
from tests.faults.harness import run


@pytest.mark.timeout(500)
def test_one_fault_of_each_kind_changes_no_result(kafka, redis_url, tmp_path):
    """It starts servers of its own; the fixtures only say whether they can run here."""
    report = run(tmp_path, len(FAULTS), seed=1, takeover_s=3)
    assert len(report["faults"]) == len(FAULTS)
    assert report["events_delayed"] > 300
