from tests.events import HOUR, at, click, end, show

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
    assert all(result["score"] == sum(result["explain"].values()) for result in reply["results"])
