"""The dashboard and the demo's search page, in Chromium."""

import pytest
from playwright.sync_api import expect

from models.simulation.traffic import DemoTraffic
from tests.events import click, show, write_log
from tests.running import goalstream, serving
from tests.streams.stages.test_drift import step, traffic

MARKUP = '<img src=x onerror="window.hacked=1"><a href="//evil.example">x</a>'
QUERY = f"jaguar {MARKUP} &#/?"
KEY = "read-0123456789abcdef"


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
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
    goalstream("replay", write_log(folder / "log", events), "--data", folder / "state")
    with serving(folder, "--data", folder / "state") as call:
        goal = call("/v1/overview")[1]["top"][0]["goals"][0]["id"]
        call("/v1/admin/goal", {"query": QUERY, "goal": goal, "label": '<a href="//evil">x</a><img src=x>'})
        shown = events[0]["results"]
        bounces = [click(500_000 + n, shown[0]["url"], session=MARKUP, dwell_s=1) for n in range(1, 4)]
        call("/v1/events", [show(500_000, results=shown, query=QUERY, session=MARKUP), *bounces])
        yield call


def test_the_keyboard_leads_from_an_alert_to_its_chart_and_csv(page, server):
    page.goto(server.address)
    alert = page.locator("section", has_text="Drifting queries")
    expect(alert).to_contain_text(QUERY)
    expect(page.locator("section", has_text="Badly served")).to_contain_text("satisfied")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == QUERY:
            break
    page.wait_for_timeout(2500)  # A refresh must leave the keyboard where it is.
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text(QUERY)
    chart = page.locator(".chart").first
    expect(chart.locator(".scatterlayer .trace")).to_have_count(2)
    expect(chart.locator(".annotation")).to_have_text(["shift"])
    expect(chart.locator(".legend")).to_contain_text('<a href="//evil">x</a>')
    expect(page.locator(".cards")).to_contain_text(f"javascript:hacked=1//{MARKUP}")
    with page.expect_download() as download:
        page.get_by_text("Download CSV").press("Enter")
    assert download.value.path().read_text("utf-8-sig").startswith("start,end,sessions")


def test_the_inspector_follows_a_session_live(page, server):
    page.goto(f"{server.address}/#/session")
    page.get_by_label("Session id").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("section", has_text="Timeline").locator(".tag")).to_have_text(["unsatisfied"] * 3)
    expect(page.locator("section", has_text="If it searched")).to_contain_text("left unsatisfied again and again")
    server("/v1/events", click(500_010, "never shown", session=MARKUP))
    expect(page.locator("section", has_text="Timeline")).to_contain_text("orphan")


@pytest.mark.parametrize(
    ("route", "page_name", "text"),
    [("", "", "Top queries"), ("query", QUERY, "first shown"), ("session", MARKUP, "why"), ("ranker", "", "interval")],
)
def test_no_page_is_wider_than_a_phone(page, server, route, page_name, text):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(server.address)
    page.evaluate("([route, name]) => location.hash = `#/${route}?${new URLSearchParams({name})}`", [route, page_name])
    expect(page.locator("main")).to_contain_text(text)
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_an_empty_server_asks_for_its_key_and_says_what_to_do(page, tmp_path):
    with serving(tmp_path, "--data", tmp_path / "state", "--key", f"read:{KEY}:shop") as call:
        page.goto(call.address)
        for key, text in (("wrong ✗", "Refused"), (KEY, "No traffic yet")):
            page.get_by_label("Key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("main")).to_contain_text(text)
        expect(page.get_by_label("App")).to_have_value("shop")
        for route, advice in (
            ("query?name=x", "8 clicked"),
            ("session?name=x", "check the id"),
            ("ranker", "--holdout"),
        ):
            page.evaluate("(route) => location.hash = `#/${route}`", route)
            expect(page.locator("main")).to_contain_text(advice)
    expect(page.get_by_role("alert")).to_contain_text("out of date")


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
def test_the_demos_story_raises_one_alert_within_a_minute(live, seed):
    now_ms = show(seed * 1.237)["time"]
    (alert,) = live.send(*DemoTraffic(now_ms, "default", seed).until(now_ms + 180_000)).outputs["drift-alerts"]
    assert (alert["query"], now_ms < alert["time"] < now_ms + 60_000) == ("jaguar", True)
