"""Posts alerts to a webhook, in a form that Slack and its imitators take."""

import html
import logging
from collections import Counter, deque
from collections.abc import Iterator
from typing import Final

import aiohttp
import msgspec
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential

from models.keys import printable
from models.options import HOUR
from models.records import DriftAlert

GIVE_UP_MS: Final = 6 * HOUR
_TIMEOUT: Final = aiohttp.ClientTimeout(total=10)
_LONGEST_WAIT_S: Final = 120
_HEADINGS: Final = {"shift": "Goals have shifted", "new_goal": "There is a new goal", "goal_gone": "A goal has gone"}

log: Final = logging.getLogger(__name__)


class Webhook(Collector):
    def __init__(self, url: str) -> None:
        self._url = url
        self._sent: deque[str] = deque(maxlen=1000)
        self._outcomes = Counter({"delivered": 0, "retried": 0, "failed": 0})

    @classmethod
    def at(cls, url: str) -> "Webhook | None":
        return cls(url) if url else None

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily("goalstream_webhook", "Alerts sent to the webhook.", labels=["outcome"])
        for outcome, count in self._outcomes.items():
            family.add_metric([outcome], count)
        yield family

    async def send(self, alert: DriftAlert) -> None:
        """Returns when it has been delivered, refused, or tried for `GIVE_UP_MS`."""
        if alert.id in self._sent:
            return
        alert = _without_control_codes(alert)
        # Escaped, or a query could mention a whole channel or hide a link.
        text = html.escape(as_text(alert), quote=False)
        body = {"text": text, "mrkdwn": False, "unfurl_links": False, "alert": msgspec.to_builtins(alert)}
        retrying = AsyncRetrying(
            retry=retry_if_exception(_may_pass),
            wait=wait_exponential(0.5, _LONGEST_WAIT_S),
            stop=stop_after_delay(GIVE_UP_MS / 1000),
            before_sleep=lambda _: self._outcomes.update(["retried"]),
            reraise=True,
        )
        try:
            await retrying(self._post, body)
            self._outcomes["delivered"] += 1
        except (aiohttp.ClientError, TimeoutError) as error:
            self._outcomes["failed"] += 1
            # The error's own text holds the URL, which is a secret.
            log.error("The webhook did not take alert %s: %s", alert.id, getattr(error, "status", type(error).__name__))
        self._sent.append(alert.id)

    async def _post(self, body: object) -> None:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True) as http,
            http.post(self._url, json=body, allow_redirects=False) as reply,
        ):
            if reply.status >= 300:
                raise aiohttp.ClientResponseError(reply.request_info, (), status=reply.status)


def as_text(alert: DriftAlert) -> str:
    if alert.detail:
        return f"Data quality in app {alert.app}: {alert.detail}"
    moves = (
        f"{new.label} {old.share:.0%} → {new.share:.0%}" for old, new in zip(alert.before, alert.after, strict=True)
    )
    return f'{_HEADINGS[alert.kind]} for "{alert.query}" in app {alert.app}: {", ".join(moves)}'


def _without_control_codes(alert: DriftAlert) -> DriftAlert:
    before, after = (
        [replace(goal, label=printable(goal.label)) for goal in goals] for goals in (alert.before, alert.after)
    )
    return replace(alert, app=printable(alert.app), query=printable(alert.query), before=before, after=after)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in (408, 429) or error.status >= 500
    return isinstance(error, aiohttp.ClientError | TimeoutError)
