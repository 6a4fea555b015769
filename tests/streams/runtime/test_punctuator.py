from types import SimpleNamespace

from faust.types import TP

from models.options import HOUR, MINUTE
from streams.runtime.punctuator import Punctuator


def test_clicks_wait_for_impressions_even_before_a_new_owner_has_asked_where_they_end():
    positions_ms = {TP("impressions", 0): HOUR, TP("clicks", 0): HOUR + MINUTE, TP("clicks", 1): 2 * HOUR}
    runners = {
        partition: SimpleNamespace(stage_name="route", task=SimpleNamespace(stage=SimpleNamespace(position_ms=at_ms)))
        for partition, at_ms in positions_ms.items()
    }
    punctuator = Punctuator(None, SimpleNamespace(runners=runners), None, None, MINUTE, MINUTE, 2)
    assert punctuator.leaders() == {TP("clicks", 1)}
