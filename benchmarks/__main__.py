"""python -m benchmarks [PART...] [--lists FILE] [--searches N]

Starts its own Kafka and Redis on loopback, as the tests do. Clicks are simulated.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import closed_loop, false_alerts, freshness, memory, serving, throughput
from benchmarks.bench import Bench
from benchmarks.workload import lists

PARTS = {
    "replay": throughput.replay,
    "worker": throughput.worker,
    "serving": serving.latency,
    "fields": serving.with_fields,
    "degraded": serving.degraded,
    "freshness": freshness.measure,
    "freshness-2": partial(freshness.measure, workers=2),
    "partitions": throughput.partitions,
    "forgets": throughput.forgets,
    "memory": memory.measure,
    "growth": throughput.growth,
    "shapes": throughput.shapes,
    "rebalance": throughput.rebalance,
    "closed-loop": closed_loop.measure,
    "false-alerts": false_alerts.measure,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
parser.add_argument("--lists", help="labelled result lists, as for `goalstream evaluate goals`; default: the demo's")
parser.add_argument("--searches", type=int, default=100_000)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part {', '.join(unknown)}")
with tempfile.TemporaryDirectory() as folder, Bench(Path(folder), lists(arguments.lists), arguments.searches) as bench:
    for name in arguments.parts or PARTS:
        print(name, json.dumps(PARTS[name](bench), indent=1), flush=True)
