import csv
import io
import json

import pytest

from models.simulation.corpus import DEMO_QUERIES
from streams.errors import GoalstreamError
from streams.formats.labelled import read_labelled_documents
from tests.events import write_log
from tests.running import goalstream, serving

SUBJECTS = {
    "animal": "Nature > Animals",
    "snake": "Nature > Animals",
    "star": "Nature > Space",
    "planet": "Nature > Space",
    "language": "Technology > Software",
    "car": "Technology > Cars",
    "coffee": "Food",
}
PAGES = [
    {**d.as_result(), "Subject": SUBJECTS[d.goal], "genre": "question" if "question" in d.title else "article"}
    for topic in DEMO_QUERIES
    for d in topic.documents
    if d.goal in SUBJECTS
]
RESULTS = [
    {"id": "cat", "title": "Leopards and other big cats", "snippet": "Their prey and habitat"},
    {"id": "code", "title": "A programming language for developers"},
    {"id": "mars", "title": "The orbit of a red planet"},
    {"id": "brew", "title": "Roasted coffee beans"},
    {"id": "bare"},
]


def as_csv(pages, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(pages[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(pages)
    return text.getvalue()


@pytest.mark.slow
def test_a_running_server_groups_by_a_facet_as_soon_as_it_is_trained_or_trained_again(tmp_path):
    data, request = tmp_path / "data", {"query": "q", "results": RESULTS, "facet": "subject", "order": "alphabetical"}
    with serving(tmp_path, "--data", data) as call:
        status, reply = call("/v1/group", request)
        assert (status, "`facet`" in reply["error"]) == (400, True)
        goalstream("train", "categories", write_log(tmp_path / "pages", PAGES), "--data", data)
        reply = call("/v1/group", request | {"tree": True})[1]
        assert [(g["label"], g["results"]) for g in reply["groups"]] == [
            ("Food", ["brew"]),
            ("Nature", ["cat", "mars"]),
            ("Technology", ["code"]),
        ]
        assert [(g["goal"], g["results"]) for g in reply["groups"][1]["children"]] == [
            ("Nature/Animals", ["cat"]),
            ("Nature/Space", ["mars"]),
        ]
        assert (reply["basis"], reply["other"]) == ("categories", ["bare"])
        assert call("/v1/group", request | {"facet": "genre"})[1]["groups"][0]["label"] == "article"
        assert call("/v1/group", request | {"app": "other"})[0] == 400
        shouted = [page | {"Subject": page["Subject"].upper()} for page in PAGES]
        goalstream("train", "categories", write_log(tmp_path / "pages", shouted), "--data", data)
        assert call("/v1/group", request)[1]["groups"][0]["label"] == "FOOD"
    shown = goalstream(
        "group", "q", "-", "--data", data, "--facet", "subject", "--tree", input=json.dumps(RESULTS)
    ).stdout
    assert shown.index("NATURE") < shown.index("ANIMALS") < shown.index("Leopards")


def test_folds_measure_each_level_on_pages_that_were_not_trained_on(tmp_path):
    def accuracy(pages):
        done = goalstream(
            "train", "categories", write_log(tmp_path / "pages", pages), "--facet", "subject", "--folds", 4
        )
        return [float(line.split()[-1]) for line in done.stdout.splitlines()[1:]]

    assert min(accuracy(PAGES)) > 0.85
    assert accuracy([page | {"Subject": f"c{n % 5}"} for n, page in enumerate(PAGES)])[0] < 0.5


@pytest.mark.parametrize(
    "content",
    [
        as_csv(PAGES).encode(),
        as_csv(PAGES, ";").encode("utf-8-sig"),
        as_csv(PAGES, "\t").encode("utf-16"),
        ("Our pages\r\n\r\n" + as_csv(PAGES) + ",,,,\r\n\r\n").encode(),
        as_csv([page | {"Subject": page["Subject"].replace(" > ", "/")} for page in PAGES]).encode(),
        json.dumps(PAGES, indent=1).encode(),
        as_csv(PAGES).replace("article", "ARTICLE ", 1).encode(),
    ],
    ids=["commas", "semicolons", "tabs in UTF-16", "a title and empty rows", "slashes", "array", "case"],
)
def test_pages_as_people_save_them(tmp_path, content):
    (tmp_path / "saved").write_bytes(content)
    assert read_labelled_documents(str(tmp_path / "saved")) == read_labelled_documents(
        str(write_log(tmp_path / "clean", PAGES))
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"name,kind\na,b\n", "no header"),
        (b"title,url\na,b\n", "no column of categories"),
        (b"title,kind\na,b,c\n", "line 2 has more cells"),
        (b"title,kind\n,b\n", "line 2: a page needs"),
        (b'title,kind\n"a,b\nc,d\n', "line 2.*quotation"),
        (b"title,kind\ncaf\xe9,b\n", "line 2 is not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, complaint):
    (tmp_path / "pages").write_bytes(content)
    with pytest.raises(GoalstreamError, match=complaint):
        read_labelled_documents(str(tmp_path / "pages"))
