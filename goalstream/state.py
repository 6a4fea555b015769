"""An embedded state: what `goalstream replay` and the HTTP routes do, as methods."""

import os
import warnings
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import msgspec

from streams.cli.options import from_keywords
from streams.embedded import Pipeline, make_folder, open_reader, open_store, service_on
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.files import Log
from streams.formats.native import DEFAULT_APP
from streams.offline.check import Watcher
from streams.offline.replay import replay
from streams.serving.insights import Insights
from streams.serving.requests import GROUP_REQUEST, RERANK_REQUEST
from streams.settings import PipelineSettings
from streams.state.schema import EMBEDDED
from streams.wall import wall_ms

Location = str | os.PathLike[str]
Reply = dict[str, Any]


class State:
    """Only `replay` takes the folder's lock, so questions can be asked beside a running server."""

    def __init__(self, folder: Location | None, settings: PipelineSettings) -> None:
        self._settings = settings
        self._cleanup = ExitStack()
        self._folder = Path(folder or self._cleanup.enter_context(TemporaryDirectory())).absolute()
        make_folder(self._folder)
        store = self._cleanup.enter_context(open_reader(self._folder, settings))
        self._service = service_on(store, EMBEDDED, settings)
        self._insights = Insights(self._service)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def replay(self, events: Location | Iterable[Location | Mapping[str, Any]], *, keep_open: bool = False) -> Reply:
        """Learns from records or the paths of logs, and returns the counts. Each problem with them is a warning."""
        settings = self._settings
        with (
            TemporaryDirectory() as scratch,
            Log(_as_files(events, Path(scratch)), wall_ms() + settings.clock.future_after_ms, settings.formats) as log,
            open_store(self._folder, settings) as store,
        ):
            pipeline = Pipeline(store, settings)
            watcher = Watcher(log, pipeline)
            report = replay(log, pipeline, keep_open=keep_open)
            problems = watcher.funnel(report.counts).problems
        for reject in report.first_rejects:
            warnings.warn(f"Rejected {reject.source.file} line {reject.source.line}: {reject.reason}", stacklevel=2)
        for problem in problems:
            warnings.warn(f"{problem.count:,} {problem.what}. {problem.advice}", stacklevel=2)
        report.use.check()
        return report.summary()

    def goals(self, query: str, app: str = DEFAULT_APP) -> Reply:
        """As `GET /v1/goals`."""
        return _answer(self._service.goals(app, query))

    def group(self, **fields: Any) -> Reply:
        """As `POST /v1/group`, which needs `query` and `results`."""
        return _answer(self._service.group(native.decode(GROUP_REQUEST, _as_json(fields))))

    def rerank(self, **fields: Any) -> Reply:
        """As `POST /v1/rerank`, which needs `session`, `query` and `results`."""
        request = native.decode(RERANK_REQUEST, _as_json(fields))
        if request.record:
            raise BadRecordError("`record` needs a server: give the impression to `replay`")
        return _answer(self._service.rerank(request))

    def queries(self, search: str = "", limit: int | None = None, after: str = "", app: str = DEFAULT_APP) -> Reply:
        """As `GET /v1/queries`."""
        return _answer(self._insights.queries(app, search, "" if limit is None else str(limit), after))

    def history(self, query: str, app: str = DEFAULT_APP) -> Reply:
        """As `GET /v1/history`."""
        return _answer(self._insights.history(app, query))

    def failing(self, app: str = DEFAULT_APP) -> Reply:
        """As `GET /v1/failing`."""
        return _answer(self._insights.failing(app))


def open(folder: Location | None = None, **settings: object) -> State:
    """Opens the folder that `--data` names, or makes it. With no folder, the state lasts until it is closed.

    Settings are named and written as the options are: `session_timeout="20m"`.
    """
    return State(folder, from_keywords(PipelineSettings, settings))


def _as_files(events: Location | Iterable[Location | Mapping[str, Any]], scratch: Path) -> list[str]:
    """Records are written to a file, so that they are read by the same rules as any log."""
    if hasattr(events, "to_dict"):
        events = events.to_dict("records")
    paths = []
    records = scratch / "records"
    with records.open("wb") as file:
        for one in [events] if isinstance(events, str | os.PathLike | Mapping) else events:
            if isinstance(one, str | os.PathLike):
                paths.append(os.fspath(one))
            else:
                file.write(_as_json(one) + b"\n")
    return [*paths, str(records)] if records.stat().st_size else paths


def _as_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=_plain)


def _plain(value: Any) -> object:
    """The values that pandas and NumPy give: a missing one, a time, an array or a number."""
    if str(value) in ("NaT", "<NA>"):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise BadRecordError(f"a value of the type {type(value).__name__} has no form in JSON")


def _answer(question: Coroutine[Any, Any, object]) -> Reply:
    """Nothing here waits, so no event loop is needed. A notebook has one running, which `asyncio.run` would refuse."""
    try:
        while True:
            question.send(None)
    except StopIteration as done:
        reply: Reply = msgspec.json.decode(msgspec.json.encode(done.value))
        return reply
