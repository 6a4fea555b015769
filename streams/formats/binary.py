"""Reads Parquet files and Avro records as JSON, with their makers' libraries, which are optional extras."""

import time
from collections.abc import Iterator
from importlib import import_module
from typing import IO, Any, Final
from urllib.parse import unquote, urlsplit

import msgspec

from streams.errors import BadRecordError, GoalstreamError, UnreachableError

PARQUET_START: Final = b"PAR1"
REGISTRY_START: Final = b"\0"
"""A schema registry's serializers start a record with this byte, and then four of the schema's id."""
_ROWS_AT_ONCE: Final = 1000
_ID_END: Final = 5
_TIMEOUT_S: Final = 5
# A schema that is missing may be on its way from another registry, so it is asked for again after a while.
_MISSING_FOR_S: Final = 60
_MISSING_REMEMBERED: Final = 10_000

_encode: Final = msgspec.json.Encoder(decimal_format="number").encode


def parquet_records(path: str, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each row with its number, which stands for a line."""
    arrow = _extra("pyarrow", "parquet", f"{path} is a Parquet file")
    try:
        batches = import_module("pyarrow.parquet").ParquetFile(stream).iter_batches(_ROWS_AT_ONCE)
        rows = (row for batch in batches for row in _in_microseconds(arrow, batch).to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, 1):
            # A column that says whether a row was clicked is what marks it as a row, so it must stay even if null.
            flags = {name: None for name in row if "click" in name.casefold()}
            yield number, _encode(flags | _plain(row))
    except (arrow.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise GoalstreamError(f"cannot read {path} as Parquet: {error}") from None


class SchemaRegistry:
    """Decodes Kafka records that name their schema by its id in a registry."""

    def __init__(self, url: str) -> None:
        self._module = _extra("confluent_kafka.schema_registry", "avro", "--schema-registry reads Avro")
        avro = _extra("confluent_kafka.schema_registry.avro", "avro", "--schema-registry reads Avro")
        parts = urlsplit(url)
        self._address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        options = {"url": self._address, "timeout": _TIMEOUT_S}
        if parts.username:
            options["basic.auth.user.info"] = unquote(f"{parts.username}:{parts.password or ''}")
        self._client = self._module.SchemaRegistryClient(options)
        self._deserialize = avro.AvroDeserializer(self._client)
        self._kinds: dict[bytes, str] = {}
        self._missing_until_s: dict[bytes, float] = {}

    def knows(self, value: bytes) -> bool:
        """Whether `as_json` can answer without asking the registry."""
        schema_id = value[1:_ID_END]
        return schema_id in self._kinds or self._missing_until_s.get(schema_id, 0) > time.monotonic()

    def as_json(self, value: bytes) -> bytes:
        """Raises `UnreachableError` if the registry does not answer, because the record itself may well be good."""
        schema_id = value[1:_ID_END]
        if not self.knows(value):
            self._look_up(schema_id)
        kind = self._kinds.get(schema_id)
        if kind == "JSON":
            return value[_ID_END:]
        if kind != "AVRO":
            found = f"is {kind}, and not Avro or JSON" if kind else "is not in the registry"
            raise BadRecordError(f"the record's schema, number {int.from_bytes(schema_id)}, {found}")
        try:
            return _encode(_plain(self._deserialize(value, None)))
        except Exception as error:
            self._raise_if_outage(error)
            raise BadRecordError(f"the record does not fit its Avro schema: {type(error).__name__}") from None

    def _look_up(self, schema_id: bytes) -> None:
        try:
            self._kinds[schema_id] = self._client.get_schema(int.from_bytes(schema_id)).schema_type or "AVRO"
        except Exception as error:
            # Any other answer, even a 404 from a wrong path, says nothing about this record.
            if getattr(error, "error_code", None) != 40403:
                raise self._unreachable(error) from None
            if len(self._missing_until_s) > _MISSING_REMEMBERED:
                self._missing_until_s.clear()
            self._missing_until_s[schema_id] = time.monotonic() + _MISSING_FOR_S

    def _raise_if_outage(self, error: Exception) -> None:
        """A schema that refers to others has them fetched while its first record is decoded."""
        if isinstance(error, self._module.SchemaRegistryError) or type(error).__module__.startswith("http"):
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"cannot use the schema registry at {self._address}: {error}")


def _extra(module: str, extra: str, why: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise GoalstreamError(f"{why}, which needs an extra: pip install 'goalstream[{extra}]'") from None


def _in_microseconds(arrow: Any, batch: Any) -> Any:
    """pandas writes times in nanoseconds, which Python's own cannot hold."""
    for index, field in enumerate(batch.schema):
        if arrow.types.is_timestamp(field.type):
            times = batch.column(index).cast(arrow.timestamp("us", field.type.tz), safe=False)
            batch = batch.set_column(index, field.name, times)
    return batch


def _plain(value: Any) -> Any:
    """A record with a schema has every field, so a null means that it was not given, and must clear nothing."""
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
