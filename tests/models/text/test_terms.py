import pytest

from models.text.terms import plain, terms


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
