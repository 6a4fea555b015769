"""Builders for events as users send them. Times are seconds after T0."""

import json

T0 = 1_767_225_600_000
MIN = 60
HOUR = 3600
DAY = 86400


def at(seconds):
    return T0 + round(seconds * 1000)


def show(seconds, name="i1", results="abc", query="q", session="s", **more):
    listed = [result if isinstance(result, dict) else {"id": result} for result in results]
    return _event("impression", seconds, session, id=name, query=query, results=listed, **more)


def click(seconds, result, impression="i1", session="s", **more):
    return _event("click", seconds, session, impression=impression, result=result, **more)


def dwell(seconds, result, dwell_s, impression="i1", session="s"):
    return _event("dwell", seconds, session, impression=impression, result=result, dwell_s=dwell_s)


def convert(seconds, result, session="s"):
    return _event("conversion", seconds, session, result=result)


def end(seconds, session="s"):
    return _event("end", seconds, session)


def clock_to(seconds):
    """Two bystanders' events, which move the clock to this time."""
    return [end(seconds, f"bystander-{n}") for n in range(2)]


def other_traffic(first_day, last_day, **more):
    """Two searches a day for something else, so that these days count as time in which the app had traffic."""
    halves = range(2 * first_day, 2 * last_day + 1)
    return [show(half * DAY / 2, query="something else", session=f"other-{half}", **more) for half in halves]


def write_log(path, events):
    path.write_text("".join(json.dumps(event, ensure_ascii=False) + "\n" for event in events), encoding="utf-8")
    return path


def _event(kind, seconds, session, **fields):
    return {"type": kind, "session": session, "time": at(seconds), **fields}
