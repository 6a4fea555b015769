"""The dashboard and the demo's search page, in Chromium."""

import re
import signal
import time

import pytest
from playwright.sync_api import expect

from models.simulation.traffic import DemoTraffic
from tests.events import DAY, T0, click, end, show, write_log
from tests.running import goalstream, serving
from tests.servers import Redis
from tests.streams.stages.test_drift import step, traffic
from tests.streams.stages.test_finding_queries import searched
from tests.system.cluster import Cluster, signal_all

MARKUP = '<img src=x onerror="window.hacked=1"><a href="//evil.example">x</a>'
QUERY = f"jaguar {MARKUP} &#/?"
KEY = "read-0123456789abcdef"
ADMIN = "admin-0123456789abcdef"
SENDER = "send-0123456789abcdef"


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(timezone_id="Asia/Kolkata", locale="en-GB"), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "data:", "blob:")) or errors.append(sent))
    yield page
    assert (errors, page.evaluate("window.hacked")) == ([], None)
    assert page.locator("main img, main a[href^='javascript'], main svg a, main a[href*='//evil']").count() == 0
    page.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With a drift, and markup in queries, titles, ids and sessions."""
    folder, events = tmp_path_factory.mktemp("dashboard"), traffic(800, step([0.8, 0.2, 0], [0.2, 0.8, 0]))
    for event in events:
        if event["type"] == "click":
            event["result"] = f"javascript:hacked=1//{MARKUP}{event['result']}"
        else:
            event["query"] = QUERY
            event["results"] = [
                {
                    "url": f"javascript:hacked=1//{MARKUP}{one['id']}",
                    "title": one["title"] + MARKUP.replace("<", "&lt;"),
                }
                for one in event["results"]
            ]
    # A quiet query has 25 searches a day, and then 15 with its goals flipped.
    busier = traffic(250, lambda _: [1, 0.1, 0], spacing_s=DAY / 25)
    quieter = traffic(150, lambda _: [0.1, 1, 0], spacing_s=DAY / 15)
    quiet = [
        event | {"app": "quiet", "session": f"{event['session']}-{days}", "time": event["time"] + days * DAY * 1000}
        for days, some in ((-20, busier), (-10, quieter))
        for event in some
    ]
    rare = searched({f"boots {n}": 2 + (n == 17) for n in range(30)}, -DAY, "rare")
    log = write_log(folder / "log", sorted([*quiet, *rare, *events], key=lambda event: event["time"]))
    goalstream("replay", log, "--data", folder / "state")
    with serving(folder, "--data", folder / "state") as call:
        goal = call("/v1/overview")[1]["top"][0]["goals"][0]["id"]
        call("/v1/admin/goal", {"query": QUERY, "goal": goal, "label": '<a href="//evil">x</a><img src=x>'})
        shown = events[0]["results"]
        bounces = [click(500_000 + n, shown[0]["url"], session=MARKUP, dwell_s=1) for n in range(1, 4)]
        call("/v1/events", [show(500_000, results=shown, query=QUERY, session=MARKUP), *bounces])
        yield call


def test_the_keyboard_leads_from_an_alert_to_its_chart_and_csv(page, server):
    page.goto(server.address)
    alert = page.locator("section", has_text="Alerts")
    expect(alert).to_contain_text(QUERY)
    expect(alert).to_contain_text('<a href="//evil">x</a>')
    expect(page.locator("section", has_text="Failing searches")).to_contain_text("mostly bounces")
    for _ in range(30):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == QUERY:
            break
    page.wait_for_timeout(2500)  # A refresh must leave the keyboard where it is.
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(QUERY)
    chart = page.locator(".chart").first
    expect(chart.locator(".series")).to_have_count(2)
    expect(chart.locator(".mark")).to_have_text(["shift"])
    expect(chart.locator(".legend")).to_contain_text('<a href="//evil">x</a>')
    expect(page.locator(".cards").first).to_contain_text(f"javascript:hacked=1//{MARKUP}")
    with page.expect_download() as download:
        page.get_by_text("Download CSV").press("Enter")
    assert download.value.suggested_filename.startswith("history-jaguar-img-src")
    assert download.value.path().read_text("utf-8-sig").startswith("start,end,sessions")


def test_the_inspector_follows_a_session_live(page, server):
    page.goto(f"{server.address}/#/session")
    page.get_by_label("Session id").fill(f" {MARKUP} ")
    page.keyboard.press("Enter")
    expect(page.locator("section", has_text="Timeline").locator(".tag")).to_have_text(["unsatisfied"] * 3)
    results = page.locator("section", has_text="If it searched").locator("tbody tr")
    expect(results.first).to_contain_text(re.compile("▲.*higher rate of satisfied clicks for this query"))
    expect(results.filter(has_text="▼").first).to_contain_text(re.compile("lower|higher"))
    server("/v1/events", click(500_010, "never shown", session=MARKUP))
    expect(page.locator("section", has_text="Timeline")).to_contain_text("orphan")


@pytest.mark.parametrize(
    ("route", "page_name", "text"),
    [
        ("", "", "Top queries"),
        ("query", QUERY, "first shown"),
        ("try", QUERY, "of users"),
        ("session", MARKUP, "why"),
        ("ranker", "", "interval"),
        ("funnel", "", "Records read"),
    ],
)
def test_no_page_is_wider_than_a_phone(page, server, route, page_name, text):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.address)
    page.evaluate("([route, name]) => location.hash = `#/${route}?${new URLSearchParams({name})}`", [route, page_name])
    expect(page.locator("main")).to_contain_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def tile(page, name):
    return page.locator(".tiles .card").filter(has=page.get_by_text(name, exact=True)).locator("b")


def go(page, route):
    page.evaluate("(route) => location.hash = `#/${route}`", route)


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.keyboard.press("Enter")


def command(page, name, verb=None):
    """Opens a command's dialog. Returns it, and the button that gives the command."""
    page.get_by_role("button", name=name).first.click()
    dialog = page.get_by_role("dialog")
    return dialog, dialog.get_by_role("button", name=verb or name)


def test_a_quiet_querys_chart_has_every_period_and_follows_the_time_range(page, server):
    periods = server("/v1/history?app=quiet&query=jaguar")[1]["periods"]
    page.goto(f"{server.address}/?app=quiet#/query?name=jaguar")
    chart = page.locator(".chart").first
    points = chart.locator(".series").first.locator("circle")
    expect(points).to_have_count(len(periods))
    heights = [float(point.get_attribute("cy")) for point in (points.nth(3), points.nth(len(periods) - 2))]
    assert abs(heights[0] - heights[1]) > 80
    expect(chart).to_contain_text(re.compile("Times are in Asia/(Kolkata|Calcutta)"))
    page.get_by_label("Time range").select_option("7d")
    expect(points).to_have_count(sum(one["end"] >= periods[-1]["end"] - 7 * DAY * 1000 for one in periods))
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    starts = {line.partition(",")[0] for line in download.value.path().read_text("utf-8-sig").splitlines()[1:]}
    assert len(starts) == points.count()


def test_a_replay_shows_its_own_totals_and_its_queries_can_be_found_and_paged(page, server):
    page.goto(f"{server.address}/?app=rare")
    expect(tile(page, "Searches")).to_have_text("61")
    expect(tile(page, "Latest traffic")).to_have_text("31 Dec 2025")
    expect(page.locator("section", has_text="Top queries").locator("li").first).to_contain_text("boots 17")
    expect(page.locator(".tick").first).to_have_text(re.compile(r"^05:\d\d$"))
    page.get_by_label("Find a query").fill("TS 2")
    expect(page.get_by_role("listbox").get_by_role("option").first).to_contain_text("boots 12")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("boots 12")
    go(page, "query")
    page.get_by_role("button", name="Next").dblclick()
    expect(page.locator("main")).to_contain_text("26 to 30 of 30")
    page.get_by_label("Find a query").fill("17")
    expect(page.locator("main li")).to_have_text(["boots 173 clicked searches"])
    page.get_by_role("link", name="boots 17").click()
    expect(page.locator("h1")).to_have_text("boots 17")
    page.go_back()
    expect(page.get_by_label("Find a query")).to_have_value("17")


def test_a_busy_session_is_drawn_whole_and_a_refresh_leaves_selected_text(page, tmp_path):
    start_s = time.time() - T0 / 1000 - 600
    events = [
        one for n in range(136) for one in (show(start_s + n, f"i{n}", query=f"{n}q"), click(start_s + n, "a", f"i{n}"))
    ]
    with serving(tmp_path, "--data", tmp_path / "state") as call:
        call("/v1/events", [*events, *(end(start_s + 300, f"bystander-{n}") for n in range(2))])
        assert sum(minute["searches"] for minute in call("/v1/overview")[1]["traffic"]) == 136
        page.goto(call.address)
        expect(tile(page, "Searches")).to_have_text("136")
        tile(page, "Clicks").select_text()
        call("/v1/events", show(start_s + 400, session="another"))
        expect(tile(page, "Searches")).to_have_text("137")
        assert page.evaluate("getSelection().toString().trim()") == "136"
        page.locator("section", has_text="Recent sessions").get_by_role("link").click()
        expect(page.locator("main")).to_contain_text("Its first 72 steps are not listed")


@pytest.mark.slow
def test_a_session_that_is_no_longer_kept_is_not_offered(tmp_path):
    log = write_log(tmp_path / "log", searched({"boots": 3}, 0))
    for kept, count in (("1MB", 1), ("1B", 0)):
        goalstream("replay", log, "--data", tmp_path / kept, "--keep-closed", kept)
        with serving(tmp_path, "--data", tmp_path / kept) as call:
            assert len(call("/v1/overview")[1]["sessions"]) == count


def test_traffic_that_has_stopped_is_0_and_each_app_has_its_own_losses(page, tmp_path):
    start_s = time.time() - T0 / 1000 - 3 * 3600
    events = [*searched({"boots": 5}, start_s), click(start_s + 20, "never shown", session=f"s{start_s}-0")]
    with serving(tmp_path, "--data", tmp_path / "state", "--holdout", "0.1") as call:
        call("/v1/events", [*events, {"type": "click"}, *searched({"hats": 2}, start_s, "other")])
        call("/v1/events", [end(start_s + 2 * 3600, f"bystander-{n}") for n in range(2)])
        page.goto(call.address)
        for name, value in (("Searches a minute", "0"), ("Rejected", "1"), ("Orphan clicks", "1")):
            expect(tile(page, name)).to_have_text(value)
        page.get_by_label("App").select_option("other")
        for name, value in (("Searches", "2"), ("Rejected", "0"), ("Orphan clicks", "0")):
            expect(tile(page, name)).to_have_text(value)
        go(page, "ranker")
        expect(page.locator("main")).to_contain_text("A holdout of 10% is running")


def test_an_empty_server_asks_for_its_key_and_says_what_to_do(page, tmp_path):
    keys = ["--key", f"read:{KEY}:shop,blog", "--key", f"send:{SENDER}"]
    with serving(tmp_path, "--data", tmp_path / "state", *keys) as call:
        page.goto(f"{call.address}/?app=not-its-own")
        for key, text in (("wrong ✗", "does not know that key"), (SENDER, "can only send"), (KEY, "No traffic yet")):
            sign_in(page, key)
            expect(page.locator("main")).to_contain_text(text)
        expect(page.get_by_label("App").locator("option")).to_have_text(["blog", "shop"])
        for route, advice in (
            ("query?name=x", "Check the spelling"),
            ("session?name=x", "check the id"),
            ("ranker", "--holdout"),
        ):
            go(page, route)
            expect(page.locator("main")).to_contain_text(advice)
        expect(page.get_by_role("button", name="Switch")).to_have_count(0)
        page.get_by_text("Sign out").click()
        expect(page.locator("main")).to_contain_text("needs a key")
        assert page.evaluate("sessionStorage.length") == 0
        sign_in(page, KEY)
        expect(page.locator("main")).to_contain_text("--holdout")
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    page.get_by_text("Sign out").click()
    expect(page.get_by_label("Key")).to_be_visible()


def test_an_admin_works_in_front_of_kafka_and_redis_until_they_stall_and_fail(page, kafka_address, unique, tmp_path):
    with Redis(tmp_path / "redis") as redis, Cluster(kafka_address, redis.url, unique, tmp_path, 2) as cluster:
        worker = cluster.start_worker()
        empty = [show(n, results=[], query="airfryer", session=f"a{n}") for n in range(20)]
        cluster.send(write_log(tmp_path / "log", empty + traffic(200, lambda _: [0.5, 0.3, 0.2])), "--close")
        cluster.wait_for(taught_pages=150)
        with serving(tmp_path, *cluster.both, "--key", f"admin:{ADMIN}", "--stall-after", "6s") as call:
            page.goto(call.address)
            sign_in(page, ADMIN)
            expect(tile(page, "Searches")).to_have_text("220")
            expect(page.locator("section", has_text="Failing searches")).to_contain_text("airfryerno results")
            go(page, "query")
            page.get_by_role("link", name="jaguar").click()
            goals = page.locator(".goal")
            expect(goals).to_have_count(3)
            basis = call("/v1/goals?query=jaguar", None, {"Authorization": f"Bearer {ADMIN}"})[1]["basis"]
            words = {"clicks": "Clicks prove these goals", "clicked_text": "grouped by their text"}
            expect(page.locator("main")).to_contain_text(words[basis])

            dialog, give = command(page, "Rename")
            dialog.get_by_label("Label").fill(MARKUP)
            give.click()
            expect(goals.first.locator("h3")).to_have_text(MARKUP)
            command(page, "Merge")[1].click()
            expect(goals).to_have_count(2)
            command(page, "Hide")[1].click()
            expect(goals.first).to_contain_text("hidden")
            goals.last.get_by_role("button", name="Merge").click()
            expect(page.get_by_label("Merge into")).to_contain_text("this will hide both")
            page.get_by_role("button", name="Cancel").click()
            page.get_by_text("Try this query").click()
            expect(page.locator(".group h3")).to_have_text([re.compile("guitar", re.I), "Other"])

            go(page, "ranker")
            dialog, give = command(page, "Switch re-ranking", "Switch")
            dialog.get_by_label("Mode").select_option("shadow")
            give.click()
            expect(tile(page, "Mode")).to_have_text("shadow")
            expect(tile(page, "Serving")).to_have_text("the engine's order")
            go(page, "query?name=jaguar")
            signal_all(worker, signal.SIGSTOP)
            dialog, give = command(page, "Reset query", "Reset")
            give.click()
            expect(dialog).to_contain_text("recorded, but not yet applied", timeout=20_000)
            expect(page.locator("#problem")).to_contain_text("The pipeline has stalled")
            dialog.get_by_role("button", name="Close").click()
            signal_all(worker, signal.SIGCONT)
            expect(page.locator("main")).to_contain_text("Nothing is known of this query", timeout=60_000)

            signal_all(worker, signal.SIGKILL)
            redis.kill()
            expect(page.locator("#problem")).to_contain_text("cannot reach Redis")
            expect(page.locator("#health")).to_have_text("failing")


def test_in_the_demo_ones_own_click_regroups_and_re_ranks(page, tmp_path):
    with serving(tmp_path, "--live", command="demo") as call:
        page.goto(f"{call.address}/search")
        expect(page.locator("#grouped h3").first).to_contain_text("cat")
        page.locator("#ranked").get_by_text("electric guitar in sunburst").press("Enter")
        page.get_by_text("This is what I wanted").press("Enter")
        expect(page.locator("#grouped h3").first).to_contain_text("guitar")
        expect(page.locator("#ranked li").first).to_contain_text("guitar")
        page.get_by_text("Inspect my session").click()
        expect(page.locator("main")).to_contain_text("fit with this session's goal")


@pytest.mark.parametrize("seed", [1, 9, 14])
@pytest.mark.slow
def test_the_demos_story_raises_one_alert_within_a_minute(live, seed):
    now_ms = show(seed * 1.237)["time"]
    (alert,) = live.send(*DemoTraffic(now_ms, "default", seed).until(now_ms + 180_000)).outputs["drift-alerts"]
    assert (alert["query"], now_ms < alert["time"] < now_ms + 60_000) == ("jaguar", True)
