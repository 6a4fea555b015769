import json

import pytest

from models.events import NEVER, Conversion, Text
from streams.formats import recognise
from streams.formats.files import Log
from streams.formats.values import filters_of, is_sorted
from streams.offline.replay import replay
from streams.settings import FormatSettings
from streams.stages.texts import TextReader
from tests.events import at, click, show, write_log
from tests.rewrites import ubi_event, ubi_query

FIELDS = {"price": 19.5, "in_stock": True, "brand": "Acme", "genres": ["comedy", "family"]}
KEPT = FIELDS | {"genres": ("comedy", "family")}


def listed(**fields):
    return [{"name": name, "value": value} for name, value in fields.items()]


def shown_in(live, path):
    closed = []
    live.pipeline.on_closed = closed.append
    with Log([str(path)], NEVER, FormatSettings(fields=",".join(FIELDS) * (path.name == "sheet"))) as log:
        assert not replay(log, live.pipeline).counts["rejected"]
    (one,) = closed
    return one.impression


def item(live, name="a"):
    return TextReader(live.pipeline.store).items("default", [name]).get(name)


def seen(name, ordinal, **about):
    event = ubi_event(at(1), "impression", name, ordinal=ordinal)
    event["event_attributes"]["object"] |= about
    return event


LOGS = {
    "native": [
        show(
            0,
            results=[{"id": "b", "score": 2, "engine_rank": 2, "fields": FIELDS}, {"id": "a", "engine_rank": 1}],
            arm="goalstream",
            filters={"Category": "Boots", "brand": []},
        )
    ],
    "metarank": [
        {
            "event": "ranking",
            "id": "i",
            "timestamp": at(0),
            "fields": listed(query="q", arm="goalstream", filters="category=boots"),
            "items": [
                {"id": "b", "relevancy": 2, "label": 1, "fields": listed(engine_rank=2, **FIELDS)},
                {"id": "a", "engine_rank": 1},
            ],
        }
    ],
    "ubi": [
        ubi_query(at(0), hits="ab", query_attributes={"arm": "goalstream", "filters": '{"category": "boots"}'}),
        seen("b", 1, engine_rank=2, score=2, object_detail=FIELDS),
        seen("a", 2),
    ],
    "sheet": "session,time,query,filters,arm,id,engine_rank,score,price,in_stock,brand,genres,clicked,purchased\n"
    f"s,{at(0)},q,category=boots,goalstream,b,2,2,19.5,TRUE,Acme,comedy|family,1,1\n"
    f"s,{at(0)},q,category=boots,goalstream,a,1,,#N/A,,,,0,0\n",
}


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_fields_scores_filters_and_the_arm(live, tmp_path, name):
    path = tmp_path / name
    path.write_text(LOGS[name]) if name == "sheet" else write_log(path, LOGS[name])
    shown = shown_in(live, path)
    assert (shown.results, shown.engine_ranks, shown.arm) == (["b", "a"], [2, 1], "goalstream")
    assert (shown.fields, shown.scores) == ([KEPT, None], [2, None])
    assert (shown.filters, shown.sorted_or_filtered, shown.is_sorted()) == ("category=boots", True, False)


def test_fields_are_bounded_and_those_left_out_are_counted(live):
    odd = {"vector": [0.1, 0.2], "nested": {"a": 1}, "huge": 1e300, "long": "x" * 500, "many": list(range(99))}
    live.send({"type": "item", "id": "a", "fields": odd | {f"f{n}": n for n in range(40)}})
    live.send({"type": "item", "id": "a", "fields": {"another": 1}})
    fields = item(live).fields
    assert (len(fields), len(fields["long"]), len(fields["many"]), live.counts["notice.unusable_fields"]) == (
        32,
        100,
        32,
        1,
    )


@pytest.mark.parametrize("together", [True, False])
def test_an_item_updates_what_it_names(live, together):
    def after(*updates):
        events = [{"type": "item", "id": "a", **update} for update in updates]
        for some in [events] if together else [[event] for event in events]:
            live.send(*some)
        return item(live)

    first = {"title": "Boot", "snippet": "Red", "domain": "acme", "fields": {"price": 5, "size": 9}}
    text = after(first, {"url": "https://shop.example/a", "snippet": None, "fields": {"price": "4.00", "size": None}})
    assert (text.title, text.snippet, text.domain, text.fields) == ("Boot", "", "acme", {"price": 4})
    text = after({"domain": None}, {"fields": None})
    assert (text.title, text.domain, text.fields) == ("Boot", "shop.example", None)
    assert after({"deleted": True}) is None
    assert after(first, {"deleted": True}, {"title": "Shoe"}) == Text("Shoe")


def test_a_metarank_price_update_keeps_the_title(live):
    for fields in (listed(title="Boot", price=5), listed(price=4)):
        live.send({"event": "item", "id": "e", "item": "a", "timestamp": at(0), "fields": fields})
    assert item(live) == Text("Boot", fields={"price": 4})


def test_a_domain_is_the_results_then_the_catalogues_then_the_urls(live):
    url = "https://shop.example/"
    live.send(*({"type": "item", "id": name, "domain": f"listed {n}"} for n, name in enumerate(["a", "b", url + "c"])))
    results = [{"id": "a", "domain": "own"}, {"id": "b", "url": url}, {"url": url + "c"}, {"id": "d", "url": url}]
    live.send(show(0, results=results), *(click(n * 40, r.get("id") or r["url"]) for n, r in enumerate(results, 1)))
    _, domains = live.finish().outputs.counters()["default", "s"]
    assert set(domains) == {"own", "listed 1", "listed 2", "shop.example"}


def test_a_conversion_has_its_action_value_and_list_in_every_format():
    ubi = ubi_event(at(0), "purchase", "a", "i")
    ubi["event_attributes"]["value"] = 17
    common = {"session": "s", "time": at(0), "timestamp": at(0)}
    for record in (
        common | {"type": "conversion", "result": "a", "action": "purchase", "value": 17, "impression": "i"},
        common | {"event": "interaction", "type": "purchase", "item": "a", "ranking": "i", "fields": listed(value=17)},
        ubi,
    ):
        found = recognise.read(json.dumps(record).encode(), None, FormatSettings(), NEVER, 0)
        assert found.event.event == Conversion(at(0), "a", "purchase", 17, "i")


@pytest.mark.parametrize(
    "sort",
    [
        *("", "NULL", "[]", "Relevance", "score desc", "score desc, id asc", "_text_match(buckets: 10):desc"),
        *("best-match", "-score", "default", "_score", '[{"_score": "desc"}]', "relevance_desc", "score:desc;name"),
        [{"_score": {"order": "desc"}}, {"price": "asc"}],
        {"order": "desc", "field": "score"},
        {"field": None, "order": "asc"},
        ["_score"],
        [""],
    ],
)
def test_the_engines_own_order_is_no_sort(sort):
    assert not is_sorted(sort)


@pytest.mark.parametrize(
    "sort",
    [
        *("price", "review_score desc", "price asc, score desc", "score asc", [{"price": "asc"}], {"field": "date"}),
        *({"_score": "asc"}, [{"_score": {"order": "asc"}}], {"field": "score", "order": "ASC"}),
    ],
)
def test_any_other_order_is_a_sort(sort):
    assert is_sorted(sort)


def test_filters_have_one_spelling():
    nothing = ["{}", "[]", "NULL", "*:*", "brand=&size=", {"price": {"min": None}, "sale": False, "brand": ["", "All"]}]
    assert set(map(filters_of, nothing)) == {""}
    same = [{"size": 9.0, "Brand": ["B", "a"]}, '{"brand": ["a", "b"], "size": "9"}', "brand=a&size=9&brand=b&sale="]
    assert set(map(filters_of, same)) == {"brand=a&brand=b&size=9"}
    assert len({filters_of({"id": [*range(500), last]}) for last in (998, 999)}) == 2


def test_stock_ubi_js_spreads_an_objects_details(live, tmp_path):
    bought = ubi_event(at(2), "purchase", "b")
    bought["event_attributes"]["object"] |= {"object_id_field": "sku", "price": 17}
    log = [ubi_query(at(0), hits="ab"), seen("b", 1, object_id_field="sku", description="Boot", **FIELDS), bought]
    assert shown_in(live, write_log(tmp_path / "log", log)).fields == [None, KEPT]
    assert recognise.read(json.dumps(bought).encode(), None, FormatSettings(), NEVER, 0).event.event.value == 17
