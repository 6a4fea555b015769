"""Whatever a task makes fits a topic with Kafka's default limit. The rig checks every message."""

from random import Random

import pytest

from streams.errors import GoalstreamError
from streams.runtime.envelopes import EnvelopeCodec
from tests.events import HOUR, click, clock_to, show
from tests.streams.runtime.rig import KAFKA


def noise(random, size):
    return random.randbytes(size // 2).hex()


def through(rig, *events):
    rig.publish(*events)
    return [rig.run(rig.start(stage)).task.stage for stage in ("route", "sessions", "queries")]


def test_a_batch_of_many_megabytes_is_split_and_all_of_it_arrives(rig):
    random = Random(0)
    lists = [show(n, results=[noise(random, 200) for _ in range(50)], session=f"s{n}") for n in range(300)]
    _, sessions, _ = through(rig, *lists)
    assert (len(rig.topics["goalstream-to-sessions"]) > 3, sessions.counts["impressions"]) == (True, 300)


def test_a_session_of_the_largest_lists_is_learned_from(rig):
    random = Random(0)
    lists = [[{"id": noise(random, 960)} for _ in range(1000)] for _ in range(3)]
    events = [e for n, one in enumerate(lists) for e in (show(n, f"i{n}", one), click(n + 0.5, one[0]["id"], f"i{n}"))]
    _, _, queries = through(rig, *events, *clock_to(HOUR))
    assert (len(rig.output("feedback-sessions")), rig.output("rejects"), queries.counts["capped_pages"]) == (3, [], 1)


def test_a_signal_that_cannot_fit_keeps_its_latest_results_and_says_so(rig):
    random = Random(0)
    names = [noise(random, 900) for _ in range(1400)]
    clicks = [click(2 + n / 9, name, f"i{n // 700}", dwell_s=40) for n, name in enumerate(names)]
    through(rig, show(0, "i0", names[:700]), show(1, "i1", names[700:]), *clicks)
    signal = rig.output("rerank-signals")[-1]
    assert (signal["truncated"], list(signal["urls"])) == (True, names[700:])


def test_an_output_that_cannot_fit_is_set_aside_with_its_topic(rig):
    random = Random(0)
    names = [noise(random, 984) for _ in range(1000)]
    through(rig, show(0, results=names), click(1, names[-1]), *clock_to(HOUR))
    (reject,) = rig.output("rejects")
    assert (reject["kind"], "the topic feedback-sessions" in reject["reason"]) == ("too_large", True)


def test_a_reject_whose_quoting_would_not_fit_is_cut(rig):
    through(rig, b"\x01" * 900_000)
    assert [reject["record"] for reject in rig.output("rejects")] == ["\x01" * 10_000]


def test_an_envelope_of_another_epoch_is_ignored_and_one_of_a_newer_format_stops_the_task(rig):
    through(rig, show(0))
    value = rig.topics["goalstream-to-sessions"][0].value
    assert rig.codec.decode("sessions", value).records
    assert EnvelopeCodec(KAFKA, "01").decode("sessions", value) is None
    with pytest.raises(GoalstreamError, match="format version 99"):
        rig.codec.decode("sessions", value[:5] + b"\x63" + value[6:])
