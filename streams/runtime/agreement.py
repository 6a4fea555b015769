"""Keeps workers whose settings would give different results from running together."""

import asyncio
from dataclasses import asdict
from typing import Any, Final

import msgspec

from models.options import name_of
from streams.errors import GoalstreamError
from streams.settings import KafkaSettings, PipelineSettings
from streams.state.redis import RedisStore
from streams.state.schema import WORKER_SETTINGS_KEY

_RENEW_EVERY_S: Final = 1
_LEASE_S: Final = 5


class SettingsAgreement:
    """Running workers keep renewing a record of their settings in Redis, which lapses soon after the last stops."""

    def __init__(self, store: RedisStore, pipeline: PipelineSettings, kafka: KafkaSettings) -> None:
        values = {name: value for group in asdict(pipeline).values() for name, value in group.items()}
        values |= {name: value for name, value in asdict(kafka).items() if "topic" in name}
        ours = {name_of(name): values[name] for name in values}
        self._store = store
        self._ours = msgspec.json.encode(ours, order="sorted")

    async def join(self, replace: bool) -> None:
        """The record may be of workers that have just stopped, so it is given time to lapse."""
        for _ in range(_LEASE_S // _RENEW_EVERY_S + 1):
            if self._store.hold(WORKER_SETTINGS_KEY, self._ours, _LEASE_S * 1000, replace) == self._ours:
                return
            await asyncio.sleep(_RENEW_EVERY_S)
        self._renew()

    async def keep(self) -> None:
        """Raises once another worker has changed the settings."""
        while True:
            await asyncio.sleep(_RENEW_EVERY_S)
            self._renew()

    def _renew(self) -> None:
        held = self._store.hold(WORKER_SETTINGS_KEY, self._ours, _LEASE_S * 1000, replace=False)
        if held == self._ours:
            return
        ours: dict[str, Any] = msgspec.json.decode(self._ours)
        theirs: dict[str, Any] = msgspec.json.decode(held)
        differing = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
        raise GoalstreamError(
            f"the group's other workers have different settings, which would mix results: "
            f"{', '.join(f'--{name}' for name in differing)}. To change them on purpose, stop every worker first, "
            "or start the new ones once with --change-settings"
        )
