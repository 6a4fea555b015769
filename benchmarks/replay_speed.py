"""CPU time of `goalstream replay`, as a multiple of parsing the same file with json.loads.

    python benchmarks/replay_speed.py [SESSIONS]

Simulated traffic: about 50 searches a second with text, half of them never repeated. Every output is written.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from models.simulation.corpus import TOPICS
from models.simulation.traffic import simulate


def measure(sessions: int) -> dict[str, float]:
    events = simulate(TOPICS, sessions, 1_767_225_600_000, gap_ms=35, one_off_share=0.5)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        log.write_text("".join(json.dumps(event) + "\n" for event in events))
        started = time.process_time()
        with log.open("rb") as lines:
            for line in lines:
                json.loads(line)
        parsing_s = time.process_time() - started
        command = Path(sys.executable).with_name("goalstream")
        subprocess.run([command, "replay", log, "--data", folder, "--out", folder], check=True, capture_output=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    replay_s = usage.ru_utime + usage.ru_stime
    return {
        "events": len(events),
        "us_per_event": round(replay_s / len(events) * 1e6, 1),
        "times_json_loads": round(replay_s / parsing_s, 1),
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]) if sys.argv[1:] else 50_000)))
