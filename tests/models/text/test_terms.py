import math

import pytest

from models.text.terms import plain, terms
from models.text.vectors import dot_products, term_weights, tf_idf


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Running of the Jaguar's cubs", ("run", "jaguar", "cub")),
        ("Aïda, AIDA", ("aida", "aida")),
        ("C++ and C# and C", ("c++", "c#", "c")),
        ("苹果手机", ("苹果", "果手", "手机")),
        ("iPhone手机 猫", ("iphon", "手机", "猫")),
        ("हिन्दी भाषा", ("हिन्दी", "भाषा")),
    ],
)
def test_terms(text, expected):
    assert terms(text) == expected


def test_highlight_tags_and_doubly_escaped_entities_are_undone():
    assert plain("<b>Fish</b> &amp;amp; &lt;em&gt;chips&lt;/em&gt;, vector<int>") == "Fish & chips, vector<int>"


def test_the_querys_words_count_for_nothing_and_their_neighbours_double():
    assert term_weights("cat", "dog cat jaguar", {"jaguar"}) == {"cat": 3.0, "dog": 1.0}


def test_tf_idf_by_hand():
    shared, own = math.log(3 / 2) ** (1 / 3), math.log(3) ** (1 / 3)
    cosines = dot_products(tf_idf([{"cat": 1, "big": 1}, {"car": 1, "big": 1}]))
    assert cosines[0, 0] == pytest.approx(1)
    assert cosines[0, 1] == pytest.approx(shared**2 / (shared**2 + own**2))
