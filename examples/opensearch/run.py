"""Starts OpenSearch, goalstream and the example shop, and stops them all at Ctrl-C."""

import argparse
import asyncio
import csv
import json
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import ClientError, ClientSession, web
from local_opensearch import is_listening, local_opensearch, running
from search import INDEX, Goalstream, find, search_request
from shop import HERE, Shop
from shoppers import SHARES, past_events

GOALSTREAM = Path(sys.executable).with_name("goalstream")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--port", type=int, default=8080, help="the shop's; goalstream and OpenSearch take the next two"
    )
    parser.add_argument("--opensearch", metavar="URL", help=f"use this server, and write to its index `{INDEX}`")
    parser.add_argument("--timeout", type=float, default=0.25, help="seconds to wait for each reply from goalstream")
    parser.add_argument("--boosts", action="store_true", help="have OpenSearch apply boosts, in place of re-ranking")
    return parser.parse_args()


async def fill(opensearch: str, log: Path) -> None:
    """Indexes the products under the default mapping, and writes a log of invented searches for them."""
    lines = []
    with (HERE / "products.csv").open(encoding="utf-8") as sheet:
        for product in csv.DictReader(sheet):
            lines += [{"index": {"_id": product.pop("id")}}, product | {"price": float(product["price"])}]
    async with ClientSession(raise_for_status=True) as http:
        bulk = "".join(json.dumps(line) + "\n" for line in lines)
        headers = {"Content-Type": "application/x-ndjson"}
        async with http.post(f"{opensearch}/{INDEX}/_bulk?refresh=true", data=bulk, headers=headers) as reply:
            if (await reply.json())["errors"]:
                raise SystemExit(f"OpenSearch did not take the products: {(await reply.text())[:1000]}")
        with log.open("w", encoding="utf-8") as output:
            for query in SHARES:
                found = await find(http, opensearch, search_request(query, ""))
                output.writelines(json.dumps(event) + "\n" for event in past_events(query, found["hits"]["hits"]))


async def open_shop(options: argparse.Namespace, opensearch: str, goalstream: str) -> web.Application:
    http = ClientSession()
    application = Shop(http, opensearch, Goalstream(http, goalstream, options.timeout), options.boosts).application()
    application.on_cleanup.append(lambda _: http.close())
    return application


def main() -> None:
    options = parse_options()
    address = f"http://127.0.0.1:{options.port}"
    if is_listening(options.port):
        raise SystemExit(f"Port {options.port} is in use: choose another with --port")
    # The servers must be stopped too if this process is terminated while they start.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        if not options.opensearch:
            print("Starting OpenSearch. The first run downloads 50 MB.", flush=True)
        opensearch = (options.opensearch or stack.enter_context(local_opensearch(options.port + 2))).rstrip("/")

        print("Indexing the products, and learning from a day of invented searches.", flush=True)
        try:
            asyncio.run(fill(opensearch, folder / "log.jsonl"))
        except ClientError as error:
            raise SystemExit(f"OpenSearch failed: {error}") from None
        data = ["--data", str(folder / "state")]
        subprocess.run([GOALSTREAM, "replay", folder / "log.jsonl", *data], check=True, stdout=subprocess.DEVNULL)

        origins = ["--allow-origin", address, "--allow-origin", f"http://localhost:{options.port}"]
        serve = [GOALSTREAM, "serve", *data, "--port", str(options.port + 1), *origins]
        goalstream = stack.enter_context(running("goalstream", serve, options.port + 1))
        web.run_app(
            open_shop(options, opensearch, goalstream),
            host="127.0.0.1",
            port=options.port,
            print=lambda _: print(f"The shop is at {address}. Ctrl-C stops everything.", flush=True),
        )


if __name__ == "__main__":
    main()
