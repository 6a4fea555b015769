"""Events arrive once, whatever the server and the user's clock do, and the tracker never harms its page."""

import pytest

from tests.browser.site import Site, results
from tests.events import MIN
from tests.servers import free_ports, wait_until
from tests.system.cluster import Cluster

STORED = "Object.keys(localStorage).length + Object.keys(sessionStorage).length"


def bounce(site, tab, name):
    tab.follow(f"#{name}")
    site.loaded(tab).back()


def browse_through_outages(site):
    site.skew_ms = 6 * MIN * 1000
    site.skip(0)
    tab = site.open(results("abcd"))
    site.expect(tab, "boots")
    site.fault = "lost reply"
    bounce(site, tab, "a")
    wait_until(lambda: site.sent("dwell"), "an attempt")
    site.fault = "503"
    bounce(site, tab, "b")
    site.call.server.kill()
    site.fault = None
    bounce(site, tab, "c")
    tab.go(f"{site.address}/plain/away")
    site.call.server.start()
    tab.go(f"{site.address}/p/cart")
    site.expect(site.loaded(tab), "boots", "a unsatisfied", "b unsatisfied", "c unsatisfied")
    # With nothing more from the user, the tracker tries again by itself.
    site.fault = "503"
    tab.run("goalstream.convert('b')")
    wait_until(lambda: site.sent("conversion"), "an attempt")
    site.fault = None
    site.expect(tab, "boots", "a unsatisfied", "b satisfied", "c unsatisfied")
    assert sum(event["type"] == "click" for post in site.posts for event in post) > len(site.sent("click")) == 3


def test_events_outlast_an_outage(site):
    browse_through_outages(site)


def test_events_outlast_an_outage_in_front_of_kafka(window, kafka_address, redis_url, unique, tmp_path):
    with Cluster(kafka_address, redis_url, unique, tmp_path, partitions=1) as cluster:
        cluster.start_workers(1)
        with Site(tmp_path, *cluster.both) as site:
            site.start_test(window, unique)
            browse_through_outages(site)
        cluster.wait_for(conversions=1, duplicates=1)
        assert [cluster.counts()[name] for name in ("impressions", "clicks", "rejected")] == [1, 3, 0]


@pytest.mark.parametrize("minutes", [6, -40, 60 * 24 * 400])
def test_a_wrong_clock_gives_a_normal_session(site, minutes):
    site.skew_ms = minutes * MIN * 1000
    site.skip(0)
    earliest_ms = site.call("/v1/events?tracker", [])[1]["tracker"]["time"]
    tab = site.open(results("abc"))
    bounce(site, tab, "a")
    site.expect(tab, "boots", "a unsatisfied")
    latest_ms = site.call("/v1/events?tracker", [])[1]["tracker"]["time"]
    # The clock is known only to within the time that a request takes, which is less than the whole test took.
    margin_ms = latest_ms - earliest_ms
    times_ms = [step["time"] for step in site.timeline(tab.run("goalstream.session"))]
    assert earliest_ms - margin_ms <= min(times_ms) <= max(times_ms) <= latest_ms + margin_ms


def test_a_clock_that_is_set_while_the_page_is_open_loses_no_click(site):
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    site.skew_ms = 6 * MIN * 1000
    site.skip(0)
    site.fault = "503"
    bounce(site, tab, "a")
    site.fault = None
    site.expect(tab, "boots", "a unsatisfied")


def test_the_queue_keeps_the_newest_events_within_its_bound(site):
    tab = site.open("")
    site.fault = "503"
    tab.run("for (let n = 0; n < 230; n++) goalstream.convert(n)")
    queued = "Object.values(localStorage).map((text) => JSON.parse(text).event?.result).filter(Boolean)"
    assert sorted(map(int, tab.run(queued))) == list(range(30, 230))


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
def test_the_shop_works_without_the_script(site, fault):
    if fault == "refuses":
        site.tag = site.tag.replace(site.proxy, f"http://127.0.0.1:{free_ports(1)[0]}")
    site.fault = "hang"
    # Opening waits for the page's load event.
    tab = site.window.open(f"{site.address}/p/7")
    tab.click("button")
    tab.wait_for("document.querySelector('#added') && !goalstream.isLoaded")
    assert not tab.errors()


def test_a_call_before_the_script_has_loaded_is_kept(site):
    site.open("<script>goalstream.convert('early')</script>")
    assert wait_until(lambda: site.sent("conversion"), "the conversion")[0]["result"] == "early"


def test_a_plain_script_tag_works_even_twice_and_without_storage(site):
    refusal = (
        "for (const name of ['localStorage', 'sessionStorage']) Object.defineProperty(window, name, {get: () => oops})"
    )
    site.tag = (
        f"<script>{refusal}</script>" + f'<script src="{site.proxy}/goalstream.js" data-app="{site.app}"></script>' * 2
    )
    tab = site.open(results("abc", link="onclick='return false'"))
    tab.click("#a")
    tab.run("goalstream.convert('a')")
    session = tab.run("goalstream.session")
    wait_until(lambda: len(site.timeline(session)) == 3, "the events")
    assert [step.get("verdict") for step in site.timeline(session)] == [None, "satisfied", None]
    assert not tab.errors()


def test_nothing_is_stored_or_sent_without_consent(site):
    site.tag = site.snippet("data-consent")
    tab = site.open(results("abc", link="onclick='return false'"))
    tab.click("#a")
    tab.run("goalstream.convert('a')")
    assert (tab.run(STORED), tab.run("goalstream.session"), site.posts) == (0, None, [])
    tab.run("goalstream.consent(true)")
    site.expect(tab, "boots")
    other = site.open("<script>goalstream.consent(true)</script>", "/privacy")
    other.run("goalstream.consent(false)")
    tab.show()
    tab.wait_for("!goalstream.session")
    tab.click("#b")
    assert tab.run(STORED) == 0
    assert not site.sent("click") + site.sent("conversion")


def test_debug_mode_says_what_was_sent_and_what_was_refused(site):
    site.tag = site.snippet("data-debug")
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    tab.run("goalstream.convert('x'.repeat(3000)); goalstream.convert('half \\ud83d')")
    wait_until(lambda: len(tab.console()) == 3, "three lines")
    refused, *sent = sorted(tab.console())
    assert sent == ["goalstream: sent conversion:", "goalstream: sent impression:"]
    assert refused.startswith("goalstream: refused conversion (")
    assert "$.result" in refused


def test_what_a_closed_tab_left_unsent_is_sent_by_an_open_one(site):
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    product = site.loaded(site.window.open(f"{site.address}/p/b"))
    # Each tab hears of being shown or hidden, and would send the queue then.
    tab.run("addEventListener('visibilitychange', (event) => event.stopPropagation(), true)")
    product.run("fetch = () => new Promise(() => {})")
    product.run("goalstream.convert('b')")
    product.close()
    wait_until(lambda: site.sent("conversion"), "the other tab to send it", 20)
