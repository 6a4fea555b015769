import pytest

from models.urls import Respellings, normal_id, registrable_domain

NAMES = ["utm_source", "UTM_Medium", "gclid", "dclid", "fbclid", "gclsrc", "wbraid", "gad_source", "msclkid", "yclid"]
NAMES += ["ttclid", "twclid", "igshid", "srsltid", "mc_cid", "_ga", "_hsenc", "mkt_tok", "pk_kwd", "mtm_source"]
NAMES += ["_pos", "_sid", "PHPSESSID", "jsessionid", "session_id", "CFTOKEN", "osCsid", "zenid", "queryID"]
NAMES += ["ASPSESSIONIDQQ"]


@pytest.mark.parametrize("name", NAMES)
def test_each_tracking_parameter_is_dropped(name):
    for url, clean in ((f"//a/p?{name}", "//a/p"), (f"//a/p?v=1&{name}=2#top", "//a/p?v=1#top")):
        assert normal_id(url) == clean


def test_other_parameters_stay():
    urls = ["//a/p?v=1&page=2", "//a/p?gclid_of_ours=1", "//a/utm_source=1"]
    assert list(map(normal_id, urls)) == urls


@pytest.mark.parametrize(
    ("url", "domain"),
    [
        ("https://en.wikipedia.org/wiki/Sun", "wikipedia.org"),
        ("http://www.bbc.co.uk:8080/news?x=a.com", "bbc.co.uk"),
        ("HTTPS://user:secret@WWW.Example.COM./", "example.com"),
        ("www.example.com/path", "example.com"),
        ("//cdn.example.com/a", "example.com"),
        ("https://one.github.io/", "one.github.io"),
        ("http://192.0.2.7/a", "192.0.2.7"),
        ("http://[2001:db8::1]:80/a", "2001:db8::1"),
        ("http://intranet/wiki", "intranet"),
        ("/products/7", ""),
        ("http://[broken", ""),
    ],
)
def test_registrable_domain(url, domain):
    assert registrable_domain(url) == domain


@pytest.mark.parametrize(
    "spellings",
    [
        ["https://a.example/caf%C3%A9%20x", "https://a.example/café x", "https://A.example/caf%c3%a9%20x"],
        ["/p?q=a+b&v=1", "/p?q=a%20b&v=1", "/p?q=a b&amp;v=1", "/p?q=a+b&v=1&sid=" + "0f" * 16],
        ["https://a.example/~x/(1),2", "https://a.example/%7Ex/%281%29%2C2"],
        ["/a/p.jsp?v=1", "/a/p.jsp;jsessionid=0A.n1?v=1", "/(S(lit3py55))/a/p.jsp?v=1", "/a/p.jsp?v=1#:~:text=x"],
    ],
)
def test_spellings_of_a_url_become_the_first(spellings):
    assert set(map(normal_id, spellings)) == {spellings[0]}


@pytest.mark.parametrize("name", ["AC/DC live", "苹果", "50%", "/story?sid=12", "/a%2Fb", "http://[broken é", "007"])
def test_other_ids_stay(name):
    assert normal_id(name) == name


def test_a_rewritten_id_is_found_only_where_one_result_fits():
    listed = ["007", "SKU-1", "9007199254740993", "/p/1/?b=2&a=1", "http://www.a.example/x", "08", "008", "é x"]
    clicked = ["7.0", " sku-1", "9007199254740992", "https://s.example/p/1?a=1&b=2#top", "https://a.example/x/"]
    find = Respellings(listed).position
    assert list(map(find, [*clicked, "%C3%A9%20x"])) == [0, 1, 2, 3, 4, 7]
    assert list(map(find, ["8", "70", "https://b.example/x", "/p/1?a=2&b=2"])) == [None] * 4
