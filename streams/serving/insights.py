"""The questions that people ask of stored state. No search waits for these."""

from models.events import NO_TEXT, Text
from models.goals.query import QueryState
from models.keys import normal_query
from streams.serving.health import Health
from streams.serving.history import HistoryReply, history
from streams.serving.inspection import Inspection, request_again, timeline
from streams.serving.overview import Overview, QueryDetail, overview, query_detail
from streams.serving.service import Service
from streams.stages.query_states import STORED_APP, STORED_QUERY
from streams.stages.status import read_status
from streams.stages.texts import item_address, read_text, text_address
from streams.stages.topology import app_key
from streams.stores.base import Address


class Insights:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._fetch, self._topology = service.fetch, service.topology

    async def health(self) -> Health:
        tasks = self._topology.tasks()
        stored = await self._fetch([Address("status", str(task)) for task in tasks])
        return Health(dict(zip(tasks, map(read_status, stored), strict=True)))

    async def overview(self, app: str) -> Overview:
        stored = await self._fetch([Address("owned", str(task), app_key(app)) for task in self._topology.query_tasks()])
        return overview(app, [STORED_APP.decode(raw) for raw in stored if raw])

    async def query(self, app: str, query: str) -> QueryDetail:
        state = await self._query_state(app, query)
        return query_detail(state) if state else QueryDetail(app, normal_query(query))

    async def history(self, app: str, query: str) -> HistoryReply:
        state = await self._query_state(app, query)
        return history(state) if state else HistoryReply(app, normal_query(query))

    async def inspect(self, app: str, session_id: str) -> Inspection:
        found = Inspection(await self._service.session(app, session_id))
        session = self._service.opened((await self._fetch([self._topology.session_address(app, session_id)]))[0])
        if session is None:
            return found
        found.timeline = timeline(session)
        if visit := session.timeline.current():
            shown = visit.listings[-1].impression
            pairs = zip(shown.results, shown.texts, strict=True)
            stored = await self._fetch([item_address(app, n) if t == NO_TEXT else text_address(t) for n, t in pairs])
            texts = [read_text(raw) or Text() for raw in stored]
            found.query, found.ranking = shown.query, await self._service.rerank(request_again(session, shown, texts))
            found.titles = {name: text.title for name, text in zip(shown.results, texts, strict=True) if text.title}
        return found

    async def _query_state(self, app: str, query: str) -> QueryState | None:
        (raw,) = await self._fetch([self._topology.query_address(app, normal_query(query))])
        return state if raw and isinstance(state := STORED_QUERY.decode(raw), QueryState) else None
