"""Goals, from events to answers."""

from random import Random

import pytest

from models.goals.settings import GoalSettings
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import simulate
from streams.settings import PipelineSettings
from streams.state.schema import EMBEDDED
from tests.events import DAY, T0, click, clock_to, other_traffic, show
from tests.running import Embedded

JAGUAR = DEMO_QUERIES[1]
CARS = [
    {"id": f"car{n}", "title": title} for n, title in enumerate(["Luxury cars", "Used cars for sale", "Sports cars"])
]
CATS = [{"id": f"cat{n}", "title": title} for n, title in enumerate(["Big cat facts", "Big cat habitat", "Wild cat"])]
GUITARS = [{"id": f"guitar{n}", "title": title} for n, title in enumerate(["Electric guitar", "Guitar strings"])]
EVERYTHING = [*CARS, *CATS, *GUITARS]


def searches(start_s, wishes, results=EVERYTHING, query="jaguar", **more):
    """One session for each wish, which clicks two of the wished-for results."""
    random, events = Random(start_s), []
    for number, wish in enumerate(wishes):
        time_s, session = start_s + 10 * number, f"s{start_s}-{number}"
        events.append(show(time_s, results=results, query=query, session=session, **more))
        chosen = random.sample(wish, min(2, len(wish)))
        events += [click(time_s + 1 + n, r["id"], session=session, app=more.get("app")) for n, r in enumerate(chosen)]
    return events


def members(update):
    return [sorted(goal["results"]) for goal in update["goals"]]


def ids(results):
    return [result["id"] for result in results]


def test_the_demo_corpus_gives_its_true_goals_and_shares(live):
    live.send(*simulate([JAGUAR], 400, T0)).finish()
    goals, goal_of = live.goals("  JAGUAR ")["goals"], {document.url: document.goal for document in JAGUAR.documents}
    assert [{goal_of[url] for url in goal["results"]} - {""} for goal in goals] == [{"car"}, {"animal"}, {"guitar"}]
    assert [goal["share"] for goal in goals] == pytest.approx([0.54, 0.35, 0.11], abs=0.06)
    assert all(word in goal["label"].lower() for word, goal in zip(["car", "cat", "guitar"], goals, strict=True))
    assert live.goals("jaguar") == live.outputs["goal-updates"][-1]


def test_there_are_no_goals_while_there_is_too_little_data(live):
    live.send(*searches(0, [CARS] * 4)).finish()
    assert (live.goals("jaguar")["goals"], live.goals("jaguar")["sessions"]) == ([], 4)
    assert live.group(query="jaguar", results=CARS)["basis"] == "text"


def test_ids_alone_are_enough(live):
    live.send(*searches(0, [CARS, CARS, CATS] * 20, [{"id": name} for name in ids(EVERYTHING)])).finish()
    assert members(live.goals("jaguar")) == [ids(CARS), ids(CATS)]
    assert all(goal["label"] for goal in live.goals("jaguar")["goals"])


def test_the_catalogue_gives_text_to_bare_ids(live):
    live.send(*({"type": "item", **item} for item in [*EVERYTHING, {"id": "new", "title": "A big cat"}]))
    live.send(*searches(0, [CARS, CARS, CATS] * 20, [{"id": name} for name in ids(EVERYTHING)])).finish()
    (group,) = live.group(query="jaguar", results=[{"id": "new"}, {"id": "cat0"}])["groups"]
    assert group["results"] == ["new", "cat0"]
    assert "cat" in group["label"].lower()


def test_strays_are_not_published(live):
    strays = [{"id": f"stray{n}", "title": title} for n, title in enumerate(["Crossword", "Boots", "Weather"])]
    live.send(*searches(0, [CARS] * 30 + [[stray] for stray in strays], [*CARS, *strays])).finish()
    assert members(live.goals("jaguar")) == [ids(CARS)]


def test_a_goal_keeps_its_id_for_life_and_no_id_is_used_again(live):
    def ids_by_goal():
        return {goal["results"][0][:3]: goal["id"] for goal in live.finish().goals("jaguar")["goals"]}

    live.send(*searches(0, [CARS, CATS] * 20))
    first = ids_by_goal()
    for month in range(1, 6):
        live.send(*other_traffic(month * 30 - 30, month * 30), *searches(month * 30 * DAY, [CATS, CATS, GUITARS] * 10))
    later = ids_by_goal()
    assert (set(first), set(later)) == ({"car", "cat"}, {"cat", "gui"})
    assert later["cat"] == first["cat"]
    live.send(*other_traffic(151, 400), *searches(400 * DAY, [CARS, CATS] * 20))
    assert not {*ids_by_goal().values()} & {*first.values(), *later.values()}
    versions = [update["version"] for update in live.outputs["goal-updates"]]
    assert versions == sorted(set(versions))


@pytest.mark.parametrize("page", [{"sort": "price"}, {"filters": {"brand": ["acme"]}}])
def test_sorted_and_filtered_pages_count_for_the_session_but_teach_no_goals(live, page):
    live.send(*searches(0, [CARS] * 30, **page)).finish()
    assert (live.goals("jaguar")["sessions"], len(live.urls("s0-0"))) == (0, 2)


def test_each_app_has_its_own_goals(live):
    live.send(*searches(0, [CARS] * 30, app="shop"), *searches(300, [CATS] * 30, app="help")).finish()
    assert [members(live.goals("jaguar", app)) for app in ("shop", "help", "default")] == [[ids(CARS)], [ids(CATS)], []]


def test_grouping_lists_each_result_once_and_places_newcomers_by_text(live):
    live.send(*searches(0, [CARS, CARS, CATS] * 20)).finish()
    newcomers = [{"id": 7, "title": "Classic cars"}, {"id": "odd", "title": "Crossword"}, {"id": "bare"}]
    request = {"query": "jaguar", "results": [CATS[0], *newcomers, CARS[0], CATS[0], GUITARS[0]]}
    reply = live.group(**request)
    assert [group["results"] for group in reply["groups"]] == [[7, "car0"], ["cat0"]]
    assert reply["other"] == ["odd", "bare", "guitar0"]
    assert [group["results"] for group in live.group(**request, order="min-rank")["groups"]] == [["cat0"], [7, "car0"]]


@pytest.mark.slow
def test_a_query_costs_a_few_bytes_if_seen_once_and_is_bounded_however_its_lists_change(live):
    def size(query):
        return len(live.pipeline.store.fetch([EMBEDDED.query_address("default", query)])[0])

    random = Random(1)
    live.send(*searches(0, [CARS], query="once"))
    for number in range(1, 400):
        words = [" ".join(f"w{random.randrange(5000)}" for _ in range(60)) for _ in range(10)]
        fresh = [{"id": f"https://example.org/{number}/{n}", "title": w, "snippet": w} for n, w in enumerate(words)]
        live.send(*searches(10 * number, [fresh], fresh, query="churning"))
    live.finish()
    assert size("once") < 150
    assert size("churning") < 100_000


def test_one_goal_splits_in_two_and_merges_again_and_the_id_follows_the_users(live):
    def after(start_s, wishes):
        live.send(*other_traffic(max(start_s // DAY - 79, 0), start_s // DAY))
        return (
            live.send(*searches(start_s, wishes, [{"id": name} for name in ids(CARS + CATS)])).finish().goals("jaguar")
        )

    (whole,) = after(0, [CARS + CATS] * 150)["goals"]
    split = after(80 * DAY, [CARS, CARS, CATS] * 100)
    assert (members(split), split["goals"][0]["id"]) == ([ids(CARS), ids(CATS)], whole["id"])
    assert [goal["id"] for goal in after(160 * DAY, [CARS + CATS] * 300)["goals"]] == [whole["id"]]


def test_a_new_goal_on_a_busy_query_is_noticed_long_before_the_next_planned_fit(live):
    live.send(*searches(0, [CARS, CATS] * 700), *searches(14_000, [CARS, GUITARS] * 200), *clock_to(20_000))
    assert ids(GUITARS) in members(live.goals("jaguar"))


def test_a_steady_query_is_seldom_published_and_its_labels_hold(live):
    live.send(*simulate([JAGUAR], 1500, T0))
    updates = live.outputs["goal-updates"]
    assert live.counts["feedback_sessions"] > 1500
    assert len(updates) < 30
    assert len({frozenset((g["id"], g["label"]) for g in u["goals"]) for u in updates if u["sessions"] > 300}) <= 1


def test_text_without_spaces_and_one_click_a_session(live):
    phones, pies = (
        [{"id": t, "title": t} for t in two] for two in (["苹果手机价格", "苹果手机评测"], ["苹果派做法", "苹果派食谱"])
    )
    live.send(*searches(0, [[one] for one in phones + pies] * 10, phones + pies, "苹果")).finish()
    assert sorted(goal["label"] for goal in live.goals("苹果")["goals"]) == ["苹果手机", "苹果派"]


@pytest.mark.parametrize("client", ["session", "user"])
def test_one_client_cannot_take_a_query_over(live, client):
    bot = []
    for number in range(500):
        common = {"session": f"bot{number}", client: "bot"}
        time_s = 300 + number / 10
        bot += [
            show(time_s, f"i{number}", EVERYTHING, "jaguar", **common),
            click(time_s, "car0", f"i{number}", **common),
        ]
    live.send(*searches(0, [CATS] * 20), *bot).finish()
    assert members(live.goals("jaguar"))[0] == ids(CATS)
    assert live.counts["capped_pages"] > 490


def test_a_sessions_other_pages_join_results_that_are_never_clicked_together(live):
    random, bare, events = Random(1), ids(CARS + CATS), []
    for number in range(150):
        for page, result in enumerate(random.sample(ids(random.choice([CARS, CATS])), 2)):
            time_s, session = 100 * number + 40 * page, f"s{number}"
            events.append(show(time_s, f"i{page}", random.sample(bare, 6), "jaguar", session))
            events.append(click(time_s + 1, result, f"i{page}", session))
    assert sorted(members(live.send(*events).finish().goals("jaguar"))) == [ids(CARS), ids(CATS)]


def test_changing_the_method_keeps_the_goals_ids(tmp_path):
    found = []
    for start_s, method in ((0, "mixture"), (1000, "river")):
        with Embedded(PipelineSettings(goals=GoalSettings(goal_method=method)), tmp_path) as live:
            live.send(*searches(start_s, [CARS, CARS, CATS] * 20)).finish()
            found.append([goal["id"] for goal in live.goals("jaguar")["goals"]])
    assert len(found[0]) == 2
    assert found[0] == found[1]


def test_goals_of_single_clicks_say_that_they_rest_on_text_and_have_a_history_and_alerts(live):
    def single_clicks(start, count, weights):
        chosen = Random(start).choices([CARS[0], CARS[2], CATS[0], CATS[1]], weights, k=count)
        for number, result in enumerate(chosen, start):
            yield show(600 * number, results=CARS + CATS, query="jaguar", session=f"s{number}")
            yield click(600 * number + 1, result["id"], session=f"s{number}")

    live.send(*single_clicks(0, 600, [70, 5, 23, 2]), *single_clicks(600, 150, [23, 2, 70, 5])).finish()
    goals = live.goals("jaguar")
    assert {goals["basis"], live.group(query="jaguar", results=CARS + CATS)["basis"]} == {"clicked_text"}
    assert [{name[:3] for name in goal["results"]} for goal in goals["goals"]] == [{"car"}, {"cat"}]
    assert all(goal["id"] in str(live.history("jaguar")) for goal in goals["goals"])
    (alert,) = live.outputs["drift-alerts"]
    cats = [next(goal["share"] for goal in alert[when] if "cat" in goal["label"]) for when in ("before", "after")]
    assert (alert["time"] > T0 + 600 * 600_000, cats[0] < 0.5 < cats[1]) == (True, True)


@pytest.mark.parametrize("narrower", ["Iron Harbour", "Night Watch"])
def test_a_narrower_query_names_the_goal_whose_results_it_leads_to(live, narrower):
    games = [
        {"id": f"game{n}", "title": f"Night Watch: Iron Harbour {part}".strip()} for n, part in enumerate(["", "II"])
    ]
    live.send(*searches(0, [games] * 20, games, narrower), *searches(300, [games, CATS] * 20, games + CATS)).finish()
    assert narrower in [goal["label"] for goal in live.goals("jaguar")["goals"]]


def one_click_each(live, query, clicks, **more):
    """`clicks` is by title. Returns the group reply for the list."""
    shown = [{"id": title, "title": title, **more.get(title, {})} for title in clicks]
    wishes = [[result] for result in shown for _ in range(clicks[result["id"]])]
    Random(1).shuffle(wishes)
    return live.send(*searches(0, wishes, shown, query)).finish().group(query=query, results=shown)


def test_a_group_holds_what_its_label_says_and_none_is_under_a_twentieth(live):
    clicks = {"Cogs 3 Gold Edition": 200, "Cogs Trilogy": 100, "Tanks 3": 3, "Tanks Gold Edition": 4, "Kart": 12}
    reply = one_click_each(live, "cogs", clicks)
    assert [group["results"] for group in reply["groups"]] == [["Cogs 3 Gold Edition"], ["Cogs Trilogy"]]
    assert reply["other"] == ["Tanks 3", "Tanks Gold Edition", "Kart"]


def test_the_editions_of_a_product_that_is_searched_for_by_name_are_one_goal(live):
    reply = one_click_each(live, "cogs 3", {"Cogs 3": 150, "Cogs 3: Gold Edition": 60, "Cogs 3: Epic Box": 40})
    assert [(group["label"], len(group["results"])) for group in reply["groups"]] == [("Cogs 3", 3)]


def test_the_catalogues_fields_name_goals_whose_titles_share_nothing(live):
    films = {genre: [{"id": f"{genre}{n}"} for n in range(10)] for genre in ("western", "musical")}
    for number, (genre, film) in enumerate((kind, one) for kind in films for one in films[kind]):
        live.send({"type": "item", **film, "title": f"Title{number}", "fields": {"genres": [genre, "classic"]}})
    shown = [film for pair in zip(*films.values(), strict=True) for film in pair]
    live.send(*searches(0, [*films.values()] * 150, shown)).finish()
    assert sorted(goal["label"] for goal in live.goals("jaguar")["goals"]) == ["musical", "western"]


def test_curly_quotes_make_no_new_query(live):
    live.send(
        *searches(0, [CARS] * 5, query="men’s “cars”"), *searches(100, [CARS] * 5, query='men\'s "cars"')
    ).finish()
    assert live.goals("men’s “cars”")["sessions"] == 10
