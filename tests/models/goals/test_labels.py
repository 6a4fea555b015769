import pytest

from models.goals.labels import GoalResult, label_goals
from models.simulation.corpus import DEMO_QUERIES
from models.text.terms import terms
from models.text.vectors import term_weights, tf_idf


def names(query, *goals, earlier=()):
    """Each goal is a list of titles, or of (id, title, snippet)."""
    rows = [[row if isinstance(row, tuple) else (row or "bare", row, "") for row in goal] for goal in goals]
    vectors = iter(tf_idf([term_weights(title, snippet, terms(query)) for goal in rows for _, title, snippet in goal]))
    return label_goals(query, [[GoalResult(*row, next(vectors)) for row in goal] for goal in rows], earlier)


def labels(*arguments, **more):
    return [name.label for name in names(*arguments, **more)]


@pytest.mark.parametrize(
    ("labelled", "words"),
    list(
        zip(
            DEMO_QUERIES,
            ["star newspaper", "car cat guitar", "programming island coffee", "programming snake", "planet metal"],
            strict=True,
        )
    ),
    ids=lambda value: getattr(value, "query", ""),
)
def test_the_demos_goals_get_short_labels_that_say_what_they_are(labelled, words):
    goals = [[(d.url, d.title, d.snippet) for d in labelled.documents if d.goal == goal] for goal in labelled.mix]
    for name, word in zip(names(labelled.query, *goals), words.split(), strict=True):
        assert word in " ".join([name.label, *name.keywords[:2]]).lower()
        assert len(name.label) < 35


def test_a_label_is_a_phrase_in_its_original_spelling_without_the_sites_name():
    cafe = [
        (f"https://tripnotes.example/{n}", f"{t} | TripNotes", "")
        for n, t in enumerate(["Café de Flore", "Menu of Café de Flore"])
    ]
    assert labels("flore", cafe, ["Flore (goddess) - Wikipedia, the free encyclopedia"]) == [
        "Café de Flore",
        "Flore (goddess)",
    ]


def test_symbols_tell_languages_apart():
    plus, sharp = labels("primer", ["C++ primer", "Modern C++ primer"], ["C# primer", "A C# primer"])
    assert (plus, sharp) == ("C++ primer", "C# primer")


def test_text_without_spaces():
    assert labels("苹果", ["苹果手机价格", "苹果手机评测"], ["苹果派做法", "苹果派食谱"]) == ["苹果手机", "苹果派"]


def test_goals_with_the_same_text_or_none_still_get_different_labels():
    found = labels("q", [("a", "Same", "")], [("b", "Same", "")], [("c", "", "")])
    assert found == ["Same", "b", "c"]


def test_a_label_stays_while_it_is_nearly_as_good_as_the_best():
    goals = ["Big cat", "Big cat facts", "Wild cat", "Wild cat facts", "Big cat cubs"], ["Cars"]
    assert [labels("jaguar", *goals, earlier=[old, None])[0] for old in (None, "Wild cat", "Guitars")] == [
        "Big cat",
        "Wild cat",
        "Big cat",
    ]
