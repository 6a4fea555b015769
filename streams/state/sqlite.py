"""The embedded store: one SQLite file."""

import secrets
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Final

from streams.errors import FencedError, GoalstreamError
from streams.state.store import LASTING_MS, Address, Changes, Commit, Lease, Write
from streams.state.versions import FORMAT_VERSION, check_format
from streams.wall import wall_ms

FILE_NAME: Final = "goalstream.sqlite"
_KEYS_A_QUERY: Final = 500
_BUSY_WAIT_MS: Final = 5000
_PURGE_WAIT_MS: Final = 50

_SCHEMA: Final = f"""
BEGIN;
CREATE TABLE tasks (
    task TEXT PRIMARY KEY, token TEXT NOT NULL, serial INTEGER NOT NULL DEFAULT 0, "offset" INTEGER,
    state BLOB NOT NULL DEFAULT x'', status BLOB, outbox BLOB NOT NULL DEFAULT x''
);
CREATE TABLE residents (task TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (task, key));
CREATE TABLE entries (task TEXT, key TEXT, expires INTEGER NOT NULL, value BLOB NOT NULL, PRIMARY KEY (task, key));
CREATE TABLE orders (number INTEGER PRIMARY KEY, value BLOB NOT NULL);
CREATE INDEX entries_by_expiry ON entries (expires);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class SqliteStore:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, the store is temporary."""
        self._where = str(folder / FILE_NAME) if folder else ""
        self.wall_ms: Callable[[], int] = wall_ms
        with self._explained():
            self._db = sqlite3.connect(self._where, _BUSY_WAIT_MS / 1000, isolation_level=None)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Makes several tasks' commits one. Inside another transaction, it joins that one."""
        if self._db.in_transaction:
            yield
            return
        with self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @property
    def format(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def claim(self, task: str) -> Lease:
        token = secrets.token_hex(8)
        with self.transaction():
            # The task is about to be written in this release's format, which an earlier one must refuse.
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._db.execute(
                "INSERT INTO tasks (task, token) VALUES (?, ?) ON CONFLICT (task) DO UPDATE SET token = excluded.token",
                (task, token),
            )
            row = self._db.execute('SELECT serial, "offset", state, outbox FROM tasks WHERE task = ?', (task,))
            return Lease(task, token, *row.fetchone())

    def holds(self, lease: Lease) -> bool:
        row = self._db.execute("SELECT token, serial FROM tasks WHERE task = ?", (lease.task,)).fetchone()
        return bool(row == (lease.token, lease.serial))

    def open_state(self, task: str) -> Iterator[bytes]:
        return (value for (value,) in self._db.execute("SELECT value FROM residents WHERE task = ?", (task,)))

    def scan(self, task: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        """It reads a page at a time, so that the caller may write meanwhile."""
        query = "SELECT key, value FROM entries WHERE task = ? AND key >= ? AND key < ? ORDER BY key LIMIT 200"
        first = prefix
        while rows := self._db.execute(query, (task, first, prefix + "~")).fetchall():
            yield from rows
            first = rows[-1][0] + " "

    def add_command(self, raw: bytes) -> int:
        """Gives its number."""
        with self.transaction():
            return int(self._db.execute("INSERT INTO orders (value) VALUES (?)", (raw,)).lastrowid or 0)

    def commands(self, first: int) -> list[tuple[int, bytes]]:
        with self._explained():
            return self._db.execute("SELECT number, value FROM orders WHERE number >= ?", (first,)).fetchall()

    def rewrite(self) -> None:
        """SQLite zeroes a deleted row, but not the copies that it left behind when it moved that row between pages."""
        with self._explained():
            self._db.execute("VACUUM")

    def purge(self) -> bool:
        """Leaves no copy of what was deleted in the files. Returns false if a reader's snapshot still needs one."""
        with self._explained():
            # The checkpoint would otherwise wait for that reader, and hold up every write meanwhile.
            self._db.execute(f"PRAGMA busy_timeout = {_PURGE_WAIT_MS}")
            try:
                is_busy, _, _ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            finally:
                self._db.execute(f"PRAGMA busy_timeout = {_BUSY_WAIT_MS}")
        return not is_busy

    def commit(self, *commits: Commit) -> None:
        if refused := [one.lease.task for one in commits if not self._try_commit(*one)]:
            raise FencedError(*refused)

    def _try_commit(self, lease: Lease, offset: int, changes: Changes, outbox: bytes) -> bool:
        task = lease.task
        db = self._db
        with self.transaction():
            moved = db.execute(
                'UPDATE tasks SET serial = serial + 1, "offset" = ?, state = ?, status = ?, outbox = ? '
                'WHERE task = ? AND token = ? AND serial = ? AND "offset" IS ?',
                (offset, changes.checkpoint, changes.status, outbox, task, lease.token, lease.serial, lease.offset),
            )
            if not moved.rowcount:
                return False
            if residents := changes.open_state.items():
                kept = [(task, key, value) for key, value in sorted(residents, key=itemgetter(0)) if value is not None]
                db.executemany("INSERT OR REPLACE INTO residents VALUES (?, ?, ?)", kept)
                gone = [(task, key) for key, value in residents if value is None]
                db.executemany("DELETE FROM residents WHERE task = ? AND key = ?", gone)
            self.write(task, changes.owned)
            self.write("", changes.shared)
        lease.serial = lease.serial + 1
        lease.offset = offset
        return True

    def put(self, *writes: Write) -> None:
        with self.transaction():
            self.write("", writes)

    def clear_outbox(self, *leases: Lease) -> None:
        with self.transaction():
            owners = [(lease.task, lease.token) for lease in leases]
            self._db.executemany("UPDATE tasks SET outbox = x'' WHERE task = ? AND token = ?", owners)

    def drop_older(self, prefix: str, age_ms: int) -> None:
        with self.transaction():
            query = "DELETE FROM entries WHERE task = '' AND key >= ? AND key < ? AND +expires < ?"
            self._db.execute(query, (prefix, prefix + "~", self.wall_ms() - age_ms + LASTING_MS))

    def expire(self, silence_ms: int) -> None:
        """Drops the values whose life is over. A silence that has just ended does not count towards it."""
        now_ms = self.wall_ms()
        if silence_ms:
            # What lasts keeps its date, which tells when it was written.
            query = "UPDATE entries SET expires = expires + ? WHERE expires < ?"
            self._db.execute(query, (silence_ms, now_ms - silence_ms + LASTING_MS // 2))
        self._db.execute("DELETE FROM entries WHERE expires <= ?", (now_ms,))

    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        wanted: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for space, task, key in addresses:
            wanted[space, task].append(key)
        with self._explained():
            found = {place: self._read(*place, keys) for place, keys in wanted.items()}
        return [found[space, task].get(key) for space, task, key in addresses]

    def _read(self, space: str, task: str, keys: list[str]) -> dict[str, bytes]:
        if space == "status":
            return dict(self._db.execute("SELECT '', status FROM tasks WHERE task = ?", (task,)))
        table = "residents" if space == "open" else "entries"
        values: dict[str, bytes] = {}
        for first in range(0, len(keys), _KEYS_A_QUERY):
            some = keys[first : first + _KEYS_A_QUERY]
            query = f"SELECT key, value FROM {table} WHERE task = ? AND key IN ({','.join('?' * len(some))})"
            values.update(self._db.execute(query, (task, *some)))
        return values

    def write(self, task: str, writes: Sequence[Write]) -> None:
        """Outside a commit, this is only for a transaction that will end with the task's commit."""
        if updates := [write.key for write in writes if write.update]:
            stored = self._read("shared", task, updates)
            writes = [w._replace(value=w.update(stored.get(w.key))) if w.update else w for w in writes]
        now_ms = self.wall_ms()
        if rows := [(task, w.key, now_ms + w.keep_ms, w.value) for w in writes if w.value]:
            self._db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?)", rows)
        if deleted := [(task, write.key) for write in writes if not write.value]:
            self._db.executemany("DELETE FROM entries WHERE task = ? AND key = ?", deleted)

    def _prepare(self) -> None:
        if version := self.format:
            check_format(version, self._where)
        # Closed sessions take a few KB each, and fit a larger page with less waste.
        self._db.executescript("PRAGMA page_size = 16384; PRAGMA cache_size = -16384;")
        # FULL, because an event is acknowledged only once it would survive a power cut.
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
        self._db.execute("PRAGMA secure_delete = ON")
        if not version:
            self._db.executescript(_SCHEMA)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise GoalstreamError(f"cannot use {self._where or 'the temporary store'}: {error}") from error
