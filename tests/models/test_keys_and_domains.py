import pytest

from models.keys import digest, normal_query
from models.urls import registrable_domain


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


@pytest.mark.parametrize("spelling", ["Café  NOIR", " cafe\u0301 noir\n", "ｃａｆé\u00a0ｎｏｉｒ"])
def test_case_spacing_and_unicode_form_make_no_new_query(spelling):
    assert normal_query(spelling) == "café noir"


def test_symbols_do_make_a_new_query():
    assert len({normal_query(query) for query in ("c++ book", "c# book", "c book")}) == 3


def test_separators_in_users_text_cannot_make_two_keys_one():
    assert digest("a:b", "c") != digest("a", "b:c")
