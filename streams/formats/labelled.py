"""Reads labelled data: result lists labelled with subtopics, and documents labelled with categories."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Final

import msgspec

from models.grouping.categories.classifier import CategoryPath, LabelledDocument, facet_name
from models.keys import normal_query
from models.simulation.corpus import Document, LabelledQuery
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import native, sheets
from streams.formats.columns import column_name
from streams.formats.files import open_text, read_records, records_of
from streams.formats.validate import MAX_SNIPPET_CHARS, MAX_TITLE_CHARS, distinct

_NOT_FACETS: Final = frozenset(["title", "snippet", "description", "url", "id", "type", "app", "domain", "links"])
_ROW: Final = msgspec.json.Decoder(dict[str, Any])


class _Result(native.ResultIn, gc=False):
    subtopics: tuple[str | int, ...] = ()


class _Query(msgspec.Struct, gc=False):
    query: native.Query
    results: list[_Result]


class _FirstRecord(msgspec.Struct, gc=False):
    type: str | None = None
    results: list[_Result] = []


_QUERY: Final = msgspec.json.Decoder(_Query, strict=False)


def is_labelled(path: str) -> bool:
    """Whether a file starts with a labelled list, and not with an event."""
    try:
        first = native.decode(msgspec.json.Decoder(_FirstRecord), next(read_records(path), (0, b""))[1])
    except BadRecordError:
        return False
    return first.type is None and bool(first.results)


def read_labelled_queries(path: str, depth: int) -> list[LabelledQuery]:
    """The queries with two or more subtopics in their top results. A subtopic's share follows its number of results."""
    queries = {}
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
            queries[normal_query(str(listed.query))] = LabelledQuery(str(listed.query), mix, documents)
    if not queries:
        raise GoalstreamError(f"{path} has no query with two or more `subtopics` in its top {depth} results")
    return list(queries.values())


def _document(name: str, result: _Result, sizes: Counter[str]) -> Document:
    goal = max(map(str, result.subtopics), key=sizes.__getitem__, default="")
    return Document(goal, name, native.text_of(result.title), native.text_of(result.snippet))


_Row = tuple[int, dict[str, Any]]


def read_labelled_documents(path: str, facets: Sequence[str] = ()) -> dict[str, list[LabelledDocument]]:
    """The documents of each facet. With no `facets`, every column but a document's own text is a facet."""
    wanted = {facet_name(facet) for facet in facets}
    documents = defaultdict(list)
    with open_text(path) as stream:
        content = stream.read()
    is_json = content.lstrip()[:1] in (b"{", b"[")
    for line, row in _json_rows(path, content) if is_json else _csv_rows(path, content):
        title, snippet, url = (str(row.get(name) or "") for name in ("title", "snippet", "url"))
        text = title[:MAX_TITLE_CHARS], (snippet or str(row.get("description") or ""))[:MAX_SNIPPET_CHARS], url
        for name in wanted or row.keys() - _NOT_FACETS:
            labels = row.get(name)
            for category in filter(None, map(_path, labels if isinstance(labels, list) else [labels])):
                if not any(part.strip() for part in text[:2]):
                    raise GoalstreamError(f"{path} line {line}: a page needs a `title` or a `snippet`")
                documents[name].append(LabelledDocument(*text, category))
    if not documents or wanted - documents.keys():
        missing = ", ".join(sorted(wanted - documents.keys())) or "beside `title`, `snippet` and `url`"
        raise GoalstreamError(f"{path} has no column of categories: {missing}")
    return {name: _spelt_alike(some) for name, some in sorted(documents.items())}


def _spelt_alike(documents: list[LabelledDocument]) -> list[LabelledDocument]:
    """Merges categories that differ only in case, spacing or Unicode form, under the commonest spelling."""
    commonest = Counter(name for document in documents for name in document.path).most_common()
    spelling = {normal_query(name): name for name, _ in reversed(commonest)}
    return [
        document._replace(path=tuple(spelling[normal_query(name)] for name in document.path)) for document in documents
    ]


def _path(label: object) -> CategoryPath:
    """Splits a label into levels at ">" or, if it has none, at "/"."""
    text = "" if label is None or isinstance(label, dict) else str(label)
    return tuple(filter(None, (" ".join(part.split()) for part in text.split(">" if ">" in text else "/"))))


def _json_rows(path: str, content: bytes) -> Iterator[_Row]:
    for line, raw in records_of(path, io.BytesIO(content)):
        try:
            row = native.decode(_ROW, raw)
        except BadRecordError as error:
            raise GoalstreamError(f"{path} line {line}: {error}") from None
        if isinstance(row.get("results"), list):
            yield from ((line, document) for document in _of_labelled_list(row))
        else:
            yield line, {facet_name(name): value for name, value in row.items()}


def _of_labelled_list(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Reads a labelled result list as documents. The query is their category, and its subtopics are below it."""
    names = row.get("subtopics") if isinstance(row.get("subtopics"), dict) else {}
    for result in (result for result in row["results"] if isinstance(result, dict)):
        below = [str((names or {}).get(str(key), key)).replace(">", " ") for key in result.get("subtopics") or [""]]
        text = {name: result.get(name) for name in ("title", "snippet", "url")}
        if text["title"] or text["snippet"]:
            yield {**text, "topic": [f"{row.get('query')} > {name}" for name in below]}


def _csv_rows(path: str, content: bytes) -> Iterator[_Row]:
    texts = {"title", "snippet", "description"}
    sheet = sheets.read(path, io.BytesIO(content), lambda header: not texts.isdisjoint(map(column_name, header)))
    if sheet is None:
        raise GoalstreamError(f"{path} has no header with a `title` or `snippet` column and a column of categories")
    names = list(map(column_name, sheet.header))
    for line, cells in sheet.rows:
        if any(cells[len(names) :]):
            raise GoalstreamError(f"{path} line {line} has more cells than the header")
        if sheet.delimiter != "\t" and any(cell.startswith('"') and cell.count('"') == 1 for cell in cells):
            raise GoalstreamError(f"{path} line {line}: is a quotation mark left open?")
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
