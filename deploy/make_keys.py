"""Makes a key for each role in a folder, unless it has them. With --show, prints them."""

import json
import secrets
import sys
from pathlib import Path

folder = Path(sys.argv[1])
settings = folder / "keys.toml"
if not settings.exists():
    keys = {role: secrets.token_hex(16) for role in ("browser", "send", "read", "admin")}
    (folder / "read").write_text(keys["read"])  # For Prometheus.
    settings.touch(0o600)
    settings.write_text(f"key = {json.dumps([f'{role}:{secret}' for role, secret in keys.items()])}\n")
if "--show" in sys.argv:
    print(settings.read_text(), end="")
