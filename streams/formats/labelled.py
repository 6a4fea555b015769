"""Result lists with subtopic labels, one query a line."""

from collections import Counter
from typing import Final

import msgspec

from models.keys import normal_query
from models.simulation.corpus import Document, Topic
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native
from streams.formats.files import read_records
from streams.formats.validate import distinct


class _Result(native.ResultIn, gc=False):
    subtopics: tuple[str | int, ...] = ()


class _Query(msgspec.Struct, gc=False):
    query: native.Query
    results: list[_Result]


class _Sniffed(msgspec.Struct, gc=False):
    type: str | None = None
    results: list[_Result] = []


_QUERY: Final = msgspec.json.Decoder(_Query, strict=False)


def is_labelled(path: str) -> bool:
    """Whether a file starts with a labelled list, and not with an event."""
    try:
        first = native.decode(msgspec.json.Decoder(_Sniffed), next(read_records(path), (0, b""))[1])
    except BadRecordError:
        return False
    return first.type is None and bool(first.results)


def read_topics(path: str, depth: int) -> list[Topic]:
    """The queries that have two or more subtopics among their top results, each wanted as often as it is listed."""
    topics = {}
    for line, raw in read_records(path):
        try:
            listed = native.decode(_QUERY, raw)
            results = distinct(listed.results)
        except BadRecordError as error:
            raise GoalstreamError(f"{path} line {line}: {error}") from None
        sizes = Counter(str(subtopic) for result in listed.results for subtopic in result.subtopics)
        documents = tuple(_document(name, results[name], sizes) for name in list(results)[:depth])
        mix = {document.goal: float(sizes[document.goal]) for document in documents if document.goal}
        if len(mix) > 1:
            topics[normal_query(str(listed.query))] = Topic(str(listed.query), mix, documents)
    if not topics:
        raise GoalstreamError(f"{path} has no query with two or more `subtopics` in its top {depth} results")
    return list(topics.values())


def _document(name: str, result: _Result, sizes: Counter[str]) -> Document:
    goal = max(map(str, result.subtopics), key=sizes.__getitem__, default="")
    return Document(goal, name, native.text_of(result.title), native.text_of(result.snippet))
