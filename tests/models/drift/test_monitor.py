from models.drift.monitor import AlertSuppressor
from models.options import DAY, HOUR

LABELS = {"car": "Cars", "cat": "Cats"}
CARS = {"car": 0.7, "cat": 0.3}
CATS = {"car": 0.3, "cat": 0.7}


def test_a_daily_rhythm_alerts_once_each_way():
    suppressor = AlertSuppressor()
    changes = []
    for day in range(3):
        changes.append(suppressor.admit(CARS, CATS, LABELS, day * DAY, day * 10_000))
        changes.append(suppressor.admit(CATS, CARS, LABELS, day * DAY + 12 * HOUR, day * 10_000 + 5000))
    assert [change and change.kind for change in changes] == ["shift", "shift", None, None, None, None]
