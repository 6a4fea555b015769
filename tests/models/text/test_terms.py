import pytest

from models.text.terms import language_of, plain, terms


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


@pytest.mark.parametrize(
    "marked",
    ["<hit>Halo</hit> 4", "**Halo** 4", "__ais-highlight__Halo__/ais-highlight__ 4", "\ue000Halo\ue001 4", "Halo™ 4"],
)
def test_other_engines_highlight_marks_are_undone(marked):
    assert plain(marked) == "Halo 4"


@pytest.mark.parametrize(
    ("language", "texts"),
    [
        ("de", ["Die Bank für den Garten", "Kredit bei der Bank mit dem besten Zins"]),
        ("fr", ["Trouver un avocat pour le divorce", "L'avocat dans les recettes de la cuisine"]),
        ("tr", ["Kedi ve köpek için mama", "Bu mama ile daha sağlıklı bir kedi"]),
        ("ru", ["Красные кроссовки", "Беговые кроссовки Nike"]),
        ("en", ["Die Hard", "La La Land", "Die Another Day", "The Man with the Golden Gun", "Das Boot"]),
        ("en", ["Halo 4", "Forza Motorsport 4", "苹果手机"]),
        ("en", []),
    ],
)
def test_the_language_is_told_from_all_the_texts_together(language, texts):
    assert language_of(texts) == language


@pytest.mark.parametrize(
    ("language", "one", "other"),
    [("de", "die Gärten", "bei dem Garten"), ("fr", "l'avocat", "avec les avocats"), ("ru", "для кошки", "кошка")],
)
def test_other_languages_are_stemmed_and_lose_their_stop_words(language, one, other):
    assert len(terms(one, language)) == 1
    assert terms(one, language) == terms(other, language)


@pytest.mark.parametrize("text", ["The <div> element", "<b> or <strong>?", "a <- b -> c"])
def test_a_tag_that_is_never_closed_is_text(text):
    assert plain(text) == text


@pytest.mark.parametrize(("language", "noun"), [("fr", "été"), ("de", "Uhr"), ("es", "trabajo"), ("ru", "человек")])
def test_nouns_are_terms(language, noun):
    assert len(terms(noun, language)) == 1
