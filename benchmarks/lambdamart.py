"""python -m benchmarks.lambdamart LOG...

Compares our re-ranking with LambdaMART's on the later half of a log. LambdaMART stands in for Metarank, which trains
that model and which we have not run. It gets the kinds of feature that Metarank offers, with counts that are up to the
moment, and is trained afresh before each tenth of the log. Gains are in mean average precision over the engine's order.
"""

import json
import sys
from collections import Counter, defaultdict

import lightgbm
import numpy as np

from models.events import Text
from models.measures.metrics import average_precision
from models.measures.reranking import impression_key
from models.options import DAY
from streams.cli.console import open_log
from streams.embedded import Pipeline, open_store
from streams.offline.replay import replay
from streams.settings import PipelineSettings
from streams.stages.texts import TextReader

_HALF_LIFE_MS = 14 * DAY
_RARE_CLICKS = 8
_PARAMETERS = {"objective": "lambdarank", "num_leaves": 15, "learning_rate": 0.06, "min_data_in_leaf": 50}


def replayed(files):
    """The closed impressions in time order, our order of each, and what is known of their results."""
    settings, closed, orders, texts = PipelineSettings(), [], {}, {}

    def ranked(search, order):
        app, shown = search.closed.app, search.closed.impression
        orders[impression_key(search.closed)] = order
        items = reader.items(app, shown.results)
        own = reader.texts(app, shown, range(len(shown.results)))
        for position, name in enumerate(shown.results):
            item = items.get(name, Text())
            fields = (item.fields or {}) | ((shown.fields and shown.fields[position]) or {})
            texts[app, name] = Text(own.get(position, item).title, fields=fields)
        reader.refresh()

    with open_log(files, settings) as log, open_store(None) as store:
        reader, pipeline = TextReader(store), Pipeline(store, settings)
        pipeline.on_closed = closed.append
        replay(log, pipeline, on_ranked=ranked)
    return sorted(closed, key=lambda one: one.impression.time_ms), orders, texts


class Counts:
    """Decayed views and clicks, by result and by query and result, and each session's own."""

    def __init__(self, texts, start_ms):
        self.texts, self.start_ms = texts, start_ms
        self.views, self.clicks, self.of_query, self.sessions = Counter(), Counter(), Counter(), defaultdict(Counter)
        kinds = {name: type(value) for text in texts.values() for name, value in text.fields.items()}
        self.numbers = sorted(name for name, kind in kinds.items() if kind in (float, bool))
        self.strings = sorted(kinds.keys() - self.numbers)

    def rows(self, closed):
        shown, session = closed.impression, self.sessions[closed.app, closed.session]
        scale, asked = self.scale(shown.time_ms), _trigrams(shown.query)
        for rank, name in enumerate(shown.results):
            text = self.texts[closed.app, name]
            row = [rank, session["click", name], session["view", name]]
            for key in ((closed.app, name), (closed.app, name, shown.query)):
                row += [self.clicks[key] / scale, (self.clicks[key] / scale + 0.3) / (self.views[key] / scale + 3)]
            title = _trigrams(text.title)
            row.append(len(asked & title) / max(len(asked | title), 1))
            row += [sum(map(session.__getitem__, _tags(text, one))) / max(session["all"], 1) for one in self.strings]
            yield row + [text.fields.get(one, np.nan) for one in self.numbers]

    def add(self, closed):
        shown, session = closed.impression, self.sessions[closed.app, closed.session]
        clicked = [shown.results[click.position] for click in closed.clicks]
        for names, totals, kind in ((shown.results, self.views, "view"), (clicked, self.clicks, "click")):
            for name in names:
                totals[closed.app, name] += self.scale(shown.time_ms)
                totals[closed.app, name, shown.query] += self.scale(shown.time_ms)
                session[kind, name] += 1
        session.update(
            tag for name in clicked for one in self.strings for tag in _tags(self.texts[closed.app, name], one)
        )
        session["all"] += len(clicked)
        self.of_query[closed.app, shown.query] += len(clicked)

    def scale(self, time_ms):
        return 2 ** ((time_ms - self.start_ms) / _HALF_LIFE_MS)


def _trigrams(text):
    padded = f" {text.casefold()} "
    return {padded[start : start + 3] for start in range(len(text))}


def _tags(text, field):
    value = text.fields.get(field, ())
    return [("tag", field, one) for one in (value if isinstance(value, tuple) else [value])]


def compare(files):
    impressions, orders, texts = replayed(files)
    counts, judged = Counts(texts, impressions[0].impression.time_ms), []
    for closed in impressions:
        good = np.zeros(len(closed.impression.results), bool)
        good[[click.position for click in closed.clicks if click.satisfied]] = True
        if good.any():
            is_rare = counts.of_query[closed.app, closed.impression.query] < _RARE_CLICKS
            judged.append((closed, np.array(list(counts.rows(closed)), float), good, is_rare))
        counts.add(closed)
    scores = []
    for tenth in range(5, 10):
        start, end = len(judged) * tenth // 10, len(judged) * (tenth + 1) // 10
        _, rows, labels, _ = zip(*judged[:start], strict=True)
        data = lightgbm.Dataset(np.vstack(rows), np.concatenate(labels), group=list(map(len, labels)))
        model = lightgbm.train(_PARAMETERS | {"seed": 1, "num_threads": 1, "verbose": -1}, data, 120)
        for closed, matrix, good, is_rare in judged[start:end]:
            theirs = np.argsort(-model.predict(matrix, num_threads=1), kind="stable")
            ways = good, good[orders[impression_key(closed)]], good[theirs]
            scores.append([is_rare, *(average_precision(way.tolist()) for way in ways)])
    scores = np.array(scores)
    return {"all": _gains(scores), "rare queries": _gains(scores[scores[:, 0] > 0])}


def _gains(scores):
    engine, ours, theirs = scores[:, 1:].sum(0) / max(len(scores), 1)
    return {"impressions": len(scores), "ours": round(ours - engine, 4), "lambdamart": round(theirs - engine, 4)}


if __name__ == "__main__":
    print(json.dumps(compare(sys.argv[1:]), indent=1))
