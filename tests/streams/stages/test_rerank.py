import math

import pytest

from models.ranking.settings import RankingSettings
from streams.settings import PipelineSettings
from tests.events import HOUR, at, click, end, show
from tests.running import Embedded

WIKIPEDIA = "http://en.wikipedia.org/wiki/The_Dangerous_Days_of_Daniel_X"
WIKIA = "http://fanon.wikia.com/wiki/The_Dangerous_Days_of_Daniel_X"
LATER = {
    "session": "s",
    "query": "the dangerous days of daniel x Altreda wiki",
    "results": [{"url": WIKIPEDIA}, {"url": WIKIA}],
}


def disappointed(live, times=5):
    first = show(0, query="the dangerous days of daniel x", results=[{"url": WIKIPEDIA}])
    return live.send(first, *(click(10 * n, WIKIPEDIA) for n in range(1, times + 1)))


def order(reply):
    return [(result["id"], result["engine_rank"]) for result in reply["results"]]


def test_five_unsatisfied_clicks_put_the_other_page_on_top(live):
    assert order(disappointed(live).rerank(**LATER)) == [(WIKIA, 2), (WIKIPEDIA, 1)]


def test_the_request_ends_the_running_dwell_for_its_own_answer_and_records_nothing(live):
    disappointed(live, 3)
    assert order(live.rerank(**LATER, time=at(35)))[0] == (WIKIA, 2)
    assert order(live.rerank(**LATER, time=at(95)))[0] == (WIKIPEDIA, 1)
    assert live.finish().urls() == {WIKIPEDIA: (1, 2)}


def test_a_closed_or_unknown_session_gets_the_engines_order(live):
    assert order(disappointed(live).rerank(**LATER | {"session": "other"}))[0] == (WIKIPEDIA, 1)
    assert order(live.rerank(**LATER, time=at(HOUR)))[0] == (WIKIPEDIA, 1)
    assert order(live.send(end(55)).rerank(**LATER))[0] == (WIKIPEDIA, 1)


def test_a_sorted_list_is_never_reranked(live):
    reply = disappointed(live).rerank(**LATER, sort="price")
    assert (reply["arm"], order(reply)[0]) == ("engine", (WIKIPEDIA, 1))


def test_ranks_count_from_the_offset_and_explain_adds_up(live):
    reply = disappointed(live).rerank(**LATER, offset=10, explain=True)
    assert order(reply) == [(WIKIA, 12), (WIKIPEDIA, 11)]
    for result in reply["results"]:
        assert result["score"] == pytest.approx(sum(part["contribution"] for part in result["explain"].values()))
    assert reply["results"][1]["explain"]["clickcount_url_unsat"]["value"] == pytest.approx(math.log(6))
    assert reply == live.rerank(**LATER, offset=10, explain=True)


def controlled(**settings):
    return Embedded(PipelineSettings(ranking=RankingSettings(**settings)))


def test_a_pinned_result_stays_and_nothing_moves_past_the_limit():
    request = LATER | {"results": [{"url": WIKIPEDIA}, *({"id": name} for name in "abcd")]}
    with controlled(max_move=2) as live:
        assert [rank for _, rank in order(disappointed(live, 6).rerank(**request))] == [2, 3, 1, 4, 5]
        assert [rank for _, rank in order(live.rerank(**request, pinned=["a"]))] == [3, 2, 1, 4, 5]
        assert order(live.rerank(**request, pinned=[WIKIPEDIA]))[0] == (WIKIPEDIA, 1)


def test_a_later_page_of_one_list_repeats_nothing_and_skips_nothing(live):
    request = {"session": "s", "query": "q", "results": [{"id": name} for name in "abcdef"]}
    live.send(show(0, results="abc"), *(click(n, "b") for n in range(1, 7)))
    assert "b" in [name for name, _ in order(live.rerank(**request))][3:]
    assert [name for name, _ in order(live.rerank(**request, page_start=3))] == list("abcdef")


def test_shadow_mode_keeps_the_engines_order_and_says_what_ours_would_be():
    with controlled(rerank="shadow") as live:
        reply = disappointed(live).rerank(**LATER)
    assert (reply["arm"], [(r["engine_rank"], r["shadow_rank"]) for r in reply["results"]]) == (
        "shadow",
        [(1, 2), (2, 1)],
    )
    assert live.outputs["rerank-signals"][-1]["boosts"] == {"urls": {}, "domains": {}}


def test_signals_carry_boosts(live):
    boosts = disappointed(live).outputs["rerank-signals"][-1]["boosts"]
    assert boosts == {"urls": {WIKIPEDIA: round(math.exp(0.2 * -0.4 * 3), 2)}, "domains": {}}


def test_the_holdout_is_sticky_and_gets_the_engines_order_and_no_boosts():
    with controlled(holdout=0.3) as live:
        arms = {n: live.rerank(**LATER | {"session": n})["arm"] for n in range(300)}
        assert all(live.rerank(**LATER | {"session": n, "query": "other"})["arm"] == arms[n] for n in range(30))
    assert 60 < list(arms.values()).count("holdout") < 120
    with controlled(holdout=1) as live:
        assert order(disappointed(live).rerank(**LATER))[0] == (WIKIPEDIA, 1)
    assert live.outputs["rerank-signals"][-1]["boosts"]["urls"] == {}
