"""One log, written in each format that goalstream reads."""

import csv
from datetime import UTC, datetime

from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import simulate
from tests.events import T0, write_log


def native_log(sessions):
    return [event for event in simulate(DEMO_QUERIES[:2], sessions, T0, gap_ms=20_000) if event["type"] != "end"]


def iso(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat(timespec="milliseconds")


def ubi_query(time_ms, query_id="q1", hits="abc", query="q", **more):
    listed = {} if hits is None else {"query_response_hit_ids": list(hits)}
    return {"query_id": query_id, "client_id": "c", "user_query": query, "timestamp": iso(time_ms), **listed, **more}


def ubi_event(time_ms, action, result, query_id="q1", session="s", ordinal=None, **more):
    attributes = {"object": {"object_id": result}, "position": {"ordinal": ordinal}}
    common = {"action_name": action, "query_id": query_id, "session_id": session, "client_id": "c"}
    return {**common, "timestamp": iso(time_ms), "event_attributes": attributes, **more}


def catalogue(events):
    return list({result["url"]: result for event in events for result in event.get("results", ())}.values())


def as_ubi(folder, events):
    """Queries, events and the catalogue in three files, and the events backwards."""
    queries, actions = [], []
    for event in events:
        client = {"client_id": f"client-{event['session']}"}
        if event["type"] == "click":
            actions.append(
                ubi_event(event["time"], "click", event["result"], event["impression"], event["session"], **client)
            )
            continue
        hits = [result["url"] for result in event["results"]]
        queries += [ubi_query(event["time"], event["id"], listed, event["query"], **client) for listed in (hits, [])]
        actions.append(ubi_event(event["time"] + 1, "impression", hits[0], event["id"], event["session"], 0, **client))
    bulk = [line for query in queries for line in ({"index": {"_index": "ubi_queries"}}, query)]
    hits = [{"_id": "x", "_source": action} for action in reversed(actions)]
    return [
        write_log(folder / name, lines)
        for name, lines in (("queries", bulk), ("events", hits), ("items", catalogue(events)))
    ]


def as_metarank(folder, events):
    def fields(**values):
        return [{"name": name, "value": value} for name, value in values.items()]

    lines = [
        {"event": "item", "id": "e", "timestamp": "0", "item": item["url"], "fields": fields(**item)}
        for item in catalogue(events)
    ]
    for event in events:
        common = {"session": event["session"], "timestamp": str(event["time"])}
        if event["type"] == "click":
            lines.append(
                {
                    "event": "interaction",
                    "id": "e",
                    "type": "click",
                    "ranking": event["impression"],
                    "item": event["result"],
                    **common,
                }
            )
        else:
            items = [{"id": result["url"]} for result in event["results"]]
            lines.append(
                {
                    "event": "ranking",
                    "id": event["id"],
                    "fields": fields(query=event["query"]),
                    "items": items,
                    **common,
                }
            )
    return [write_log(folder / "metarank", lines)]


def as_csv(folder, events):
    """Sorted by rank, so that no list's rows are together."""
    clicked, rows = {(e["impression"], e["result"]): iso(e["time"]) for e in events if e["type"] == "click"}, []
    for event in events:
        for rank, result in enumerate(event.get("results", ()), 1):
            at = clicked.get((event["id"], result["url"]), "")
            rows.append(
                [event["session"], iso(event["time"]), event["query"], rank, *result.values(), int(bool(at)), at]
            )
    with (folder / "log.csv").open("w", encoding="utf-8", newline="") as file:
        header = ["session", "time", "query", "rank", "url", "title", "snippet", "clicked", "click_time"]
        csv.writer(file).writerows([header, *sorted(rows, key=lambda row: row[3])])
    return [folder / "log.csv"]


FORMATS = {
    "native": lambda folder, events: [write_log(folder / "native", events)],
    "ubi": as_ubi,
    "metarank": as_metarank,
    "csv": as_csv,
}
