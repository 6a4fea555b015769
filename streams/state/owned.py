"""A task's own values in the store, as they will be after its next commit."""

from collections.abc import Sequence

from streams.state.store import LASTING_MS, Address, Reader, Write


class OwnedValues:
    """Gathers the task's writes, and reads them back before they are committed."""

    def __init__(self, task: str, store: Reader) -> None:
        self._task = task
        self._store = store
        self._writes: dict[str, Write] = {}
        self.unwritten_bytes = 0

    def fetch(self, keys: Sequence[str]) -> list[bytes | None]:
        """In one round trip."""
        writes = self._writes
        addresses = [Address("owned", self._task, key) for key in keys if key not in writes]
        stored = iter(self._store.fetch(addresses) if addresses else ())
        return [(writes[key].value or None) if key in writes else next(stored) for key in keys]

    def write(self, key: str, value: bytes, keep_ms: int = LASTING_MS) -> None:
        self._writes[key] = Write(key, value, keep_ms)
        self.unwritten_bytes += len(key) + len(value)

    def delete(self, key: str) -> None:
        self.write(key, b"")

    def take_writes(self) -> list[Write]:
        writes = list(self._writes.values())
        self._writes = {}
        self.unwritten_bytes = 0
        return writes
