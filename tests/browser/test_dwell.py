"""Whether a click is satisfied, however its result is opened."""

import pytest

from tests.browser.chromium import CONTROL
from tests.browser.site import results


@pytest.mark.parametrize(("path", "is_kept"), [("/p/", True), ("/p/", False), ("/plain/", True)])
def test_dwell_lasts_until_the_user_comes_back(site, path, is_kept):
    tab = site.open(results("abc", path=path) + "<script>new BroadcastChannel('list').onmessage = () => {}</script>")
    tab.run("window.isKept = true")
    for name, seconds in (("a", 34), ("b", 1)):
        tab.follow(f"#{name}")
        if path == "/p/":
            site.loaded(tab)
        if not is_kept:
            # A message drops the list's page from the back/forward cache, so that Back loads it again.
            tab.run("new BroadcastChannel('list').postMessage(0)")
        site.skip(seconds)
        tab.back()
        site.loaded(tab)
        # Time on the list is not dwell.
        site.skip(40)
    assert bool(tab.run("window.isKept")) == is_kept
    site.expect(tab, "boots", "a satisfied", "b unsatisfied")
    assert site.window.cookie_names() == {"ahead_ms"}


def test_dwell_goes_on_over_further_pages_and_a_list_of_related_items(site):
    site.pages["/p/a"] = '<a id="more" href="/p/reviews">Reviews</a>' + results("xy", "", filters='{"like": "a"}')
    tab = site.open(results("abc"))
    tab.follow("#a")
    site.expect(site.loaded(tab), "boots", "a unsatisfied", "")
    site.skip(17)
    tab.follow("#more")
    site.loaded(tab)
    site.skip(17)
    tab.go(f"{site.address}/search")
    site.expect(site.loaded(tab), "boots", "a satisfied", "")


def test_a_visit_is_reported_as_soon_as_it_satisfies(site):
    tab = site.open(results("abc"))
    tab.follow("#a")
    site.loaded(tab)
    site.skip(28)
    tab.reload()
    site.expect(site.loaded(tab), "boots", "a satisfied")


def test_time_in_another_tab_is_not_dwell(site):
    tab = site.open(results("abc"))
    tab.follow("#a")
    site.loaded(tab)
    site.window.open(f"{site.address}/plain/mail")
    tab.wait_for("document.hidden")
    site.skip(100)
    tab.show()
    tab.back()
    site.expect(tab, "boots", "a unsatisfied")


@pytest.mark.parametrize(
    ("markup", "how"),
    [
        ({}, {"button": "middle"}),
        ({}, {"modifiers": CONTROL}),
        ({"link": "target=_blank"}, {}),
        ({"link": "onclick='window.open(this.href); return false'"}, {}),
        ({"path": "/redirect/"}, {"button": "middle"}),
    ],
)
def test_a_conversion_in_a_new_tab_satisfies_its_click(site, markup, how):
    tab = site.open(results("abc", **markup))
    tab.click("#b", **how)
    product = site.loaded(site.window.new_tab())
    product.show()
    product.click("button")
    product.close()
    tab.show()
    site.expect(tab, "boots", "b satisfied")
    assert [event["result"] for event in site.sent("conversion")] == ["b"]


def test_a_result_that_is_opened_from_the_context_menu_is_a_click_and_a_dismissed_menu_is_none(site):
    tab = site.open(results("abc", link="oncontextmenu='return false'"))
    tab.click("#a", "right")
    tab.click("#b", "right")
    product = site.loaded(site.window.open(f"{site.address}/p/b"))
    site.skip(34)
    tab.show()
    site.expect(product, "boots", "b satisfied")


def open_three_behind(site, path):
    tab = site.open(results("abc", path=path))
    opened = []
    for name in "abc":
        tab.click(f"#{name}", modifiers=CONTROL)
        opened.append(site.window.new_tab())
    return tab, opened


def test_each_background_tab_has_the_time_that_it_was_read(site):
    tab, opened = open_three_behind(site, "/p/")
    site.skip(60)
    front = tab
    for index, seconds in ((1, 33), (2, 1.5), (0, 33)):
        site.loaded(opened[index]).show()
        front.wait_for("document.hidden")
        front = opened[index]
        site.skip(seconds)
    opened[0].close()
    tab.show()
    site.expect(tab, "boots", "a satisfied", "b satisfied", "c unsatisfied")


def test_background_tabs_without_the_tracker_have_the_absences_from_the_list_in_turn(site):
    tab, opened = open_three_behind(site, "/plain/")
    for other, seconds in zip(opened, (33, 33, 1.5), strict=True):
        other.show()
        tab.wait_for("document.hidden")
        site.skip(seconds)
        tab.show()
    site.expect(tab, "boots", "a satisfied", "b satisfied", "c unsatisfied")


def test_tabs_that_share_one_long_absence_are_not_taken_for_bounces(site):
    tab, opened = open_three_behind(site, "/plain/")
    opened[0].show()
    tab.wait_for("document.hidden")
    site.skip(70)
    tab.show()
    tab.go(f"{site.address}/p/cart")
    site.expect(site.loaded(tab), "boots", "a satisfied", "b satisfied", "c satisfied")


def test_a_foreground_tab_without_the_tracker_has_the_absence_from_the_list(site):
    tab = site.open(results("abc", path="/plain/", link="target=_blank"))
    for name, seconds in (("a", 34), ("b", 1)):
        tab.click(f"#{name}")
        site.window.new_tab()
        tab.wait_for("document.hidden")
        site.skip(seconds)
        tab.show()
        site.skip(40)
    site.expect(tab, "boots", "a satisfied", "b unsatisfied")


@pytest.mark.parametrize("path", ["/p/", "/plain/"])
def test_a_tab_that_is_closed_unread_is_not_satisfied(site, path):
    tab = site.open(results("abc", path=path))
    tab.click("#b", modifiers=CONTROL)
    behind = site.window.new_tab()
    site.skip(60)
    behind.close()
    site.expect(tab, "boots", "b unsatisfied")


@pytest.mark.parametrize("overlay", ["<div style='position: fixed; inset: 0'", "<aside role=dialog"])
def test_a_quick_view_has_the_time_that_it_was_open(site, overlay):
    opens = "onclick='view.hidden = false; return false'"
    tab = site.open(f"{results('abc', link=opens)}{overlay} id=view hidden onclick='this.hidden = true'>A boot")
    is_open = "Object.values(sessionStorage).some((text) => JSON.parse(text).isOverlay && !JSON.parse(text).isOver)"
    for name, seconds in (("a", 34), ("b", 1)):
        tab.click(f"#{name}")
        tab.wait_for(is_open)
        site.skip(seconds)
        tab.click("#view")
        tab.wait_for(f"!{is_open}")
        site.skip(40)
    site.expect(tab, "boots", "a satisfied", "b unsatisfied")
