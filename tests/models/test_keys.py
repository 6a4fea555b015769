import pytest

from models.keys import digest, normal_query


@pytest.mark.parametrize("spelling", ["Café  NOIR", " cafe\u0301 noir\n", "ｃａｆé\u00a0ｎｏｉｒ"])
def test_case_spacing_and_unicode_form_make_no_new_query(spelling):
    assert normal_query(spelling) == "café noir"


@pytest.mark.parametrize(
    "spellings",
    [
        ("İSTANBUL", "İstanbul", "istanbul", "i\u0307stanbul"),
        ("KIRMIZI", "Kırmızı"),
        ("ΚΑΦΕΣ", "Καφές", "ΚΑΦΈΣ"),
        ("ΠΡΩΤΕΪΝΗ", "πρωτεΐνη"),
        ("STRASSE", "Straße", "STRAẞE"),
        ("ЁЛКА", "ёлка"),
    ],
)
def test_capitals_make_no_new_query_in_any_script(spellings):
    (query,) = set(map(normal_query, spellings))
    assert normal_query(query) == query


def test_symbols_do_make_a_new_query():
    assert len({normal_query(query) for query in ("c++ book", "c# book", "c book")}) == 3


def test_separators_in_users_text_cannot_make_two_keys_one():
    assert digest("a:b", "c") != digest("a", "b:c")
