"""What counts as a search, as a result and as a click."""

import json

import pytest

from tests.browser.site import results
from tests.events import MIN
from tests.servers import wait_until

ONE_PAGE_APP = f"""<main></main><button onclick="more()">More</button><script>
let list = {json.dumps(results("abc"))};
const draw = () => (document.querySelector("main").innerHTML = location.pathname == "/search" ? list : "A product");
function more() {{
  list = {json.dumps(results("abcdef"))};
  draw();
}}
addEventListener("click", (event) => {{
  if (!event.target.href) return;
  event.preventDefault();
  history.pushState(null, "", event.target.href);
  draw();
}});
addEventListener("popstate", draw);
draw();
</script>"""
HAS_LEFT = "Object.values(sessionStorage).some((text) => JSON.parse(text).hasLeft && !JSON.parse(text).isOver)"


def lists(site):
    return [(one["query"], one["offset"], "".join(r["id"] for r in one["results"])) for one in site.sent("impression")]


def test_a_one_page_app_with_load_more_makes_one_search(site):
    tab = site.open(ONE_PAGE_APP)

    def read(name, seconds):
        tab.click(f"#{name}")
        tab.wait_for(HAS_LEFT)
        site.skip(seconds)
        tab.run("history.back()")
        tab.wait_for(f"!({HAS_LEFT})")

    read("a", 34)
    tab.click("button")
    read("e", 1)
    site.expect(tab, "boots", "a satisfied", "boots", "e unsatisfied")
    # The second is a later page of the same search, which does not show the first click's result again.
    assert lists(site) == [("boots", 0, "abc"), ("boots", 3, "def")]


def test_a_reload_a_return_from_page_two_and_a_second_mounting_are_the_same_search(site):
    site.pages["/search?page=2"] = results("def", offset=3)
    tab = site.open(results("abc") + '<a id="next" href="/search?page=2">Next</a>')
    site.expect(tab, "boots")
    tab.reload()
    site.loaded(tab).follow("#next")
    site.expect(site.loaded(tab), "boots", "boots")
    tab.back()
    tab.run("document.querySelector('ol').outerHTML += ''")
    site.loaded(tab).follow("#b")
    site.expect(site.loaded(tab), "boots", "boots", "b open")
    assert lists(site) == [("boots", 0, "abc"), ("boots", 3, "def")]


def test_hidden_rows_and_lists_are_left_out(site):
    style = "<style>li:has(#b), :checked ~ ol li:has(#a) { display: none } li:has(#c) { display: contents }</style>"
    tab = site.open(f"{style}<input type=checkbox>{results('abcd')}<div hidden>{results('xy', 'mobile')}</div>")
    site.expect(tab, "boots")
    tab.click("input")
    site.expect(tab, "boots", "boots")
    assert lists(site) == [("boots", 0, "acd"), ("boots", 0, "cd")]


@pytest.mark.parametrize("meanwhile", ["", "list.replaceChildren()", "list.outerHTML += ''"])
def test_a_new_query_waits_for_its_results(site, meanwhile):
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    tab.run(f"""
        const list = document.querySelector("ol");
        list.dataset.goalstreamQuery = "hats";
        {meanwhile};
        setTimeout(() => (document.querySelector("ol").outerHTML = {json.dumps(results("xy", "hats"))}), 1200)""")
    site.expect(tab, "boots", "hats")
    assert lists(site) == [("boots", 0, "abc"), ("hats", 0, "xy")]


def test_a_click_on_results_that_are_about_to_be_replaced_belongs_to_their_own_query(site):
    tab = site.open(f"<div aria-busy=true>{results('abc', link='onclick=event.preventDefault()')}</div>")
    tab.run("document.querySelector('ol').dataset.goalstreamQuery = 'hats'")
    tab.click("#b")
    site.expect(tab, "boots", "b open")


def test_a_new_query_with_the_same_results_or_with_none_is_a_search_after_all(site):
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    for count, change in enumerate(["dataset.goalstreamQuery = 'boot'", "replaceChildren()"], 2):
        tab.run(f"document.querySelector('ol').{change}")
        wait_until(lambda count=count: site.skip(1) or len(lists(site)) == count, "the list")
    assert lists(site) == [("boots", 0, "abc"), ("boot", 0, "abc"), ("boot", 0, "")]


def test_only_a_link_to_the_result_is_a_click_and_a_double_click_is_one(site):
    tab = site.open("""<ol data-goalstream-query="boots" onclick="return false">
        <li data-goalstream-result="a"><a id="first" href="/save/a">Save for later</a><h3><a href="/p/a">A</a></h3>
            <a id="script" href="#">Compare</a> <a id="action" href="/p/a?save">Save</a>
            <a id="ignored" href="/p/a" data-goalstream-ignore>Share</a>
        <li><a data-goalstream-result="b" href="/p/b">B <button id="inner">Save</button></a>
        <li data-goalstream-result="c"><a href="/p/c">C</a> <a id="reviews" href="/p/c#reviews">Reviews</a>
        <li data-goalstream-result="d"><h3>D</h3><button id="view" data-goalstream-link>Quick view</button></ol>""")
    for name in ("first", "script", "action", "ignored", "inner"):
        tab.click(f"#{name}")
    tab.click("#reviews", times=2)
    tab.click("#view")
    site.expect(tab, "boots", "c unsatisfied", "d open")
    assert len(site.sent("click")) == 2


def test_a_results_own_link_is_found_among_others(site):
    tab = site.open("""<div data-goalstream-query="boots" onclick="return false">
        <p data-goalstream-result><a href="/save">Save</a><a href="/p/1"><img></a><a href="/p/1">One</a></p>
        <p data-goalstream-result><a href="/2.jpg"><img></a><a href="/s" role=button>Save</a><a href="/p/2">Two</a></p>
        <a href="/p/3"><span id="three" data-goalstream-result>Three</span></a></div>""")
    tab.click("#three")
    site.expect(tab, "boots", f"{site.address}/p/3 open")
    found = [(one["url"].removeprefix(site.address), one["title"]) for one in site.sent("impression")[0]["results"]]
    assert found == [("/p/1", "One"), ("/p/2", "Two"), ("/p/3", "Three")]


def test_a_picture_link_a_relative_url_and_empty_filters(site):
    tab = site.open("""<ol data-goalstream-query="the &lt;b&gt;sun" data-goalstream-filters='{}'>
        <li data-goalstream-result><a id="picture" href="/p/7"><img width=40 height=40 alt="Photo">Sale</a>
            <a href="/p/7">Solar filter</a><p data-goalstream-snippet>Safe
        <li data-goalstream-result="sku-8"><a id="eight" href="/p/8?from=list"><img width=40 height=40 alt="Tripod"></a>
        </ol>""")
    for link, url in (("#picture", "/p/7"), ("#eight", "/p/8")):
        tab.follow(link)
        site.loaded(tab).run(f"goalstream.convert('{url}', {{action: 'cart', value: 9.5}})")
        tab.back()
    site.expect(tab, "the <b>sun", f"{site.address}/p/7 satisfied", "sku-8 satisfied")
    (shown,) = site.sent("impression")
    assert [(one["title"], one.get("snippet")) for one in shown["results"]] == [
        ("Solar filter", "Safe"),
        ("Tripod", None),
    ]
    assert shown["filters"] == {}
    assert {(one["action"], one["value"]) for one in site.sent("conversion")} == {("cart", 9.5)}


@pytest.mark.parametrize("attributes", ["", "data-session=named"])
def test_a_click_on_a_page_that_was_left_open_is_a_click(site, attributes):
    site.tag = site.snippet(attributes)
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    first = tab.run("goalstream.session")
    site.skip(31 * MIN)
    tab.follow("#b")
    wait_until(lambda: site.timeline(first)[-1]["type"] == "click", "the click")
    assert site.timeline(first)[-1]["rank"] == 2
    assert len(site.sent("impression")) == 1
    assert (site.loaded(tab).run("goalstream.session") == first) == bool(attributes)


def test_a_click_on_a_list_that_a_newer_search_has_closed_is_a_click(site):
    site.pages["/hats"] = results("xy", "hats")
    tab = site.open(results("abc"))
    site.expect(tab, "boots")
    site.window.open(f"{site.address}/hats")
    site.expect(tab, "boots", "hats")
    site.skip(6 * MIN)
    tab.show()
    tab.follow("#b")
    site.expect(site.loaded(tab), "boots", "hats", "b open")


def test_clicks_join_the_impression_that_the_back_end_recorded(site):
    def page():
        asked = {"app": site.app, "session": "s", "query": "boots", "results": [{"id": "a"}, {"id": "b"}]}
        return results("ab", impression=site.call("/v1/rerank", asked | {"record": True})[1]["impression"])

    site.tag = site.snippet("data-session=s")
    tab = site.open(page)
    tab.follow("#a")
    site.loaded(tab).back()
    site.expect(tab, "boots", "a unsatisfied")
    assert not site.sent("impression")
    site.skip(31 * MIN)
    tab.follow("#b")
    wait_until(lambda: site.timeline("s")[-1].get("result") == "b", "the click")
    assert site.timeline("s")[-1]["rank"] == 2
    assert not site.sent("impression")


@pytest.mark.parametrize("change", ["goalstreamQuery = 'boots red'", """goalstreamFilters = '{"size": 9}'"""])
def test_a_click_soon_after_a_change_that_left_the_same_rows_belongs_to_the_new_search(site, change):
    tab = site.open(results("abc", link="onclick='return false'"))
    site.expect(tab, "boots")
    tab.run(f"document.querySelector('ol').dataset.{change}; new Promise((done) => setTimeout(done, 1000))")
    tab.click("#b")
    (click,) = wait_until(lambda: site.sent("click"), "the click")
    assert [one["id"] == click["impression"] for one in site.sent("impression")] == [False, True]


@pytest.mark.parametrize(
    ("path", "later", "expected"),
    [
        ("/p/", "?variant=2#reviews", "b"),
        ("/p/item?id=", "?id=b&colour=red#reviews", "b"),
        ("/p/item?id=", "?id=z", "/p/item?id=z"),
    ],
)
def test_a_conversion_follows_its_page_through_a_change_of_url(site, path, later, expected):
    tab = site.open(results("abc", path=path))
    tab.follow("#b")
    site.loaded(tab).run(f"history.replaceState(null, '', '{later}'); goalstream.convert()")
    (conversion,) = wait_until(lambda: site.sent("conversion"), "the conversion")
    assert conversion["result"].removeprefix(site.address) == expected


def test_a_cart_counts_only_for_the_search_that_it_came_from(site):
    site.pages["/hats"] = results("ba", "hats")
    tab = site.open(results("abc"))
    tab.follow("#b")
    site.loaded(tab).go(f"{site.address}/hats")
    site.loaded(tab).follow("#b")
    site.loaded(tab).click("button")
    site.expect(tab, "boots", "b unsatisfied", "hats", "b satisfied")
