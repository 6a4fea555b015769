"""python -m tests.faults [--faults 100] [--seed 1]"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.faults.harness import run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=100)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--takeover-after", type=int, default=8, help="seconds; 8 is the workers' default")
arguments = parser.parse_args()
folder = Path(tempfile.mkdtemp(prefix="goalstream-faults-"))
print(f"Logs are in {folder}")
print(json.dumps(run(folder, arguments.faults, arguments.seed, arguments.takeover_after), indent=2))
