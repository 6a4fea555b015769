import pytest

from models.urls import may_have_tracking, registrable_domain, without_tracking

NAMES = ["utm_source", "UTM_Medium", "gclid", "dclid", "fbclid", "gclsrc", "wbraid", "gad_source", "msclkid", "yclid"]
NAMES += ["ttclid", "twclid", "igshid", "srsltid", "mc_cid", "_ga", "_hsenc", "mkt_tok", "pk_kwd", "mtm_source"]


@pytest.mark.parametrize("name", NAMES)
def test_each_tracking_parameter_is_dropped_and_is_seen_in_a_list(name):
    for url, clean in ((f"//a/p?{name}", "//a/p"), (f"//a/p?v=1&{name}=2#top", "//a/p?v=1#top")):
        assert without_tracking(url) == clean
        assert may_have_tracking(["//a/first", url, "//a/last"])


def test_other_parameters_stay():
    urls = ["//a/p?v=1&page=2", "//a/p?gclid_of_ours=1", "//a/utm_source=1"]
    assert list(map(without_tracking, urls)) == urls
    assert not may_have_tracking(urls)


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
