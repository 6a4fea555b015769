import pytest

from models.goals.labels import GoalResult, Labeller
from models.simulation.corpus import DEMO_QUERIES
from models.text.terms import language_of


def names(query, *goals, clicks=None, earlier=(), values=None, **more):
    """Each goal is a list of titles, or of (id, title, snippet). A bare title is its own id."""
    rows = [[row if isinstance(row, tuple) else (row or "bare", row, "") for row in goal] for goal in goals]
    language = language_of(text for goal in rows for row in goal for text in row[1:])
    clicks, values = clicks or {}, values or {}
    members = [[GoalResult(*row, clicks.get(row[0], 1), values.get(row[0], ())) for row in goal] for goal in rows]
    return Labeller(query, members, language, all_wanted=True, **more).labels(earlier)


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
    assert [labels("jaguar", *goals, earlier=[old, ""])[0] for old in ("", "Wild cat", "Guitars")] == [
        "Big cat",
        "Wild cat",
        "Big cat",
    ]


def test_a_label_names_what_is_clicked_and_not_what_is_listed_most():
    titles = ["Battlefield 3", "Forza Motorsport 4", "Forza Motorsport 3", "Forza Motorsport 2"]
    assert labels("games", titles, ["Halo"]) == ["Forza Motorsport", "Halo"]
    assert labels("games", titles, ["Halo"], clicks={"Battlefield 3": 90}) == ["Battlefield 3", "Halo"]


def test_a_phrase_that_users_search_for_is_preferred():
    goals = ["Night Watch: Iron Harbour", "Night Watch: Iron Harbour II"], ["Kart Racer"]

    def searching_for(*words):
        return labels("games", *goals, searched=lambda phrase, _: phrase == words)[0]

    assert (searching_for("night", "watch"), searching_for("iron", "harbour")) == ("Night Watch", "Iron Harbour")


@pytest.mark.parametrize(
    ("query", "titles", "label"),
    [
        ("dead island", ["Dead Island"], "Dead Island"),
        ("black ops", ["Call of Duty: Black Ops"], "Call of Duty: Black Ops"),
        ("sci-fi", ["Alien", "Blade Runner", "Solaris", "Gattaca"], "sci-fi"),
        ("boots", [("a", "", "")], "boots"),
        ("adultery", [("a", "Title", "A wife leaves."), ("b", "Other", "His wife lies.")], "adultery"),
        ("romance", [("a", "First Dates", ""), ("b", "Two", "Dates go wrong."), ("c", "Three", "Dates.")], "romance"),
    ],
)
def test_an_only_goal_keeps_the_querys_words_or_is_named_by_them(query, titles, label):
    assert labels(query, titles) == [label]


@pytest.mark.parametrize(
    ("result", "label"),
    [
        ("Just Dance 3", "Just Dance 3"),
        ("Need for Speed: The Run", "Need for Speed"),
        ("Game of the Year Edition", "Game of the Year Edition"),
        (("a", "", "Grand tour. Flights to New ..."), "Grand tour"),
        (("a", "", "EA. Racing"), "Racing"),
    ],
)
def test_a_label_is_not_cut_off_or_a_scrap(result, label):
    assert labels("q", [result], ["Other"])[0].startswith(label)


def test_a_label_in_another_language_does_not_end_on_a_little_word():
    seats = ["Banco de madera para el jardín", "Un banco para el jardín con respaldo", "El mejor banco para el parque"]
    money = ["Cómo abrir una cuenta en el banco", "Las comisiones de una cuenta en el banco"]
    found = labels("banco", seats, money)
    assert ("jardín" in found[0], "cuenta" in found[1]) == (True, True)
    assert not {label.split()[-1] for label in found} & {"de", "el", "en", "para", "una", "con"}


def test_a_broad_goal_is_named_by_a_word_that_runs_through_it_and_not_by_one_of_its_many_titles():
    plots = ["seems the {0}", "seems a dragon to {0}", "{0} seems over", "{0}"]
    films = [(f"f{n}", f"Title{n}", plots[n % 4].format(f"place{n}")) for n in range(40)]
    assert labels("q", films, ["Other"])[0] == "dragon"


def test_a_label_names_all_of_an_only_goal_and_not_its_most_clicked_edition():
    titles = ["Night Watch: Iron Harbour 3 Hardened Edition", "Night Watch: Iron Harbour 3"]
    assert labels("iron harbour 3", titles, clicks=dict(zip(titles, (53, 47), strict=True))) == [titles[1]]


def test_a_broad_goal_whose_text_has_nothing_in_common_is_named_from_its_fields():
    films, others = [f"Title{n}" for n in range(30)], ["Other one", "Other two"]
    values = {name: ("in stock", "film noir" if name in films else "musical") for name in films + others}
    assert labels("q", films, others, values=values, clicks={"Title0": 5})[0] == "film noir"


@pytest.mark.parametrize(
    ("query", "one", "other", "expected"),
    [
        ("дуб", "Стол для кухни|Стол на заказ|Стол с ящиком", "Дверь для бани|Дверь из массива", ["Стол", "Дверь"]),
        ("gold", "Uhr für den Herrn|Uhr mit der Kette", "Ring für die Dame|Ring aus dem Orient", ["Uhr", "Ring"]),
        ("lino", "Uomo in un abito|Uomo con la giacca", "Casa con le tende|Casa per il mare", ["Uomo", "Casa"]),
    ],
)
def test_a_noun_on_the_librarys_stop_list_can_name_a_goal(query, one, other, expected):
    assert [label.split(",")[0] for label in labels(query, one.split("|"), other.split("|"))] == expected
