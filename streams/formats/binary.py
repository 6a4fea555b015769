"""Reads Parquet files and Avro records as JSON, with their makers' libraries, which are optional extras."""

import re
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from typing import IO, Any, Final
from urllib.parse import unquote, urlsplit
from uuid import UUID

import msgspec
from cachetools import TTLCache

from streams.errors import BadRecordError, GoalstreamError, UnreachableError

PARQUET_START: Final = b"PAR1"
REGISTRY_START: Final = b"\0"
"""A schema registry's serializers start a record with this byte, and then four of the schema's id."""
SCHEMA_HEADERS: Final = ("__value_schema_id", "__key_schema_id")
"""They may put the id in a header instead, as a byte of 1 and then sixteen of a UUID."""
_ROWS_AT_ONCE: Final = 1000
_ID_END: Final = {0: 5, 1: 17}
_NO_SUCH_SCHEMA: Final = 40403
_TIMEOUT_S: Final = 5
# A schema that is missing may be on its way from another registry, so it is asked for again after a while.
_MISSING_FOR_S: Final = 60
_MISSING_REMEMBERED: Final = 10_000

_encode: Final = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


def parquet_records(path: str, stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each row with its number, which stands for a line. A folder named `app=shop` gives its rows that column."""
    folders = {name: unquote(value) for name, value in re.findall(r"/(\w+)=([^/]*)(?=/)", path)}
    arrow = _extra("pyarrow", "parquet", f"{path} is a Parquet file")
    try:
        batches = import_module("pyarrow.parquet").ParquetFile(stream).iter_batches(_ROWS_AT_ONCE)
        structs = (batch.to_struct_array() for batch in batches)
        plain = (some.cast(_in_microseconds(arrow, some.type), safe=False) for some in structs)
        rows = (row for some in plain for row in some.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, 1):
            # A column that says whether a row was clicked is what marks it as a row, so it must stay even if null.
            flags = {name: None for name in row if "click" in name.casefold()}
            yield number, _encode(folders | flags | _plain(row))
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
        self._missing: TTLCache[bytes, bool] = TTLCache(_MISSING_REMEMBERED, _MISSING_FOR_S)

    def knows(self, value: bytes) -> bool:
        """Whether `as_json` can answer without asking the registry."""
        return _schema_id(value) in self._kinds or _schema_id(value) in self._missing

    def as_json(self, value: bytes) -> bytes:
        """Raises `UnreachableError` if the registry does not answer, because the record itself may well be good."""
        schema_id = _schema_id(value)
        if not self.knows(value):
            self._look_up(schema_id)
        kind = self._kinds.get(schema_id)
        if kind == "JSON":
            return value[len(schema_id) :]
        if kind != "AVRO":
            found = f"is {kind}, and not Avro or JSON" if kind else "is not in the registry"
            raise BadRecordError(f"the record's schema, number {int.from_bytes(schema_id[1:])}, {found}")
        try:
            return _encode(_plain(self._deserialize(value, None)))
        except Exception as error:
            self._raise_if_outage(error)
            raise BadRecordError(f"the record does not fit its Avro schema: {type(error).__name__}") from None

    def _look_up(self, schema_id: bytes) -> None:
        number = int.from_bytes(schema_id[1:])
        try:
            if schema_id[0]:
                self._kinds[schema_id] = self._client.get_schema_by_guid(str(UUID(int=number))).schema_type or "AVRO"
            # A registry has no larger ids, and answers a request for one as it would a wrong path.
            elif number < 2**31:
                self._kinds[schema_id] = self._client.get_schema(number).schema_type or "AVRO"
        except Exception as error:
            # Any other answer, even a 404 from a wrong path, says nothing about this record.
            if getattr(error, "error_code", None) != _NO_SUCH_SCHEMA:
                raise self._unreachable(error) from None
        self._missing[schema_id] = True

    def _raise_if_outage(self, error: Exception) -> None:
        """A schema that refers to others has them fetched while its first record is decoded."""
        if isinstance(error, self._module.SchemaRegistryError) or type(error).__module__.startswith("http"):
            raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> UnreachableError:
        return UnreachableError(f"cannot use the schema registry at {self._address}: {error}")


def _schema_id(value: bytes) -> bytes:
    if value[0] not in _ID_END:
        raise BadRecordError("the record's header holds no schema id")
    return value[: _ID_END[value[0]]]


def _extra(module: str, extra: str, why: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise GoalstreamError(f"{why}, which needs an extra: pip install 'goalstream[{extra}]'") from None


def _in_microseconds(arrow: Any, kind: Any) -> Any:
    """pandas writes times and durations in nanoseconds, which Python's own cannot hold."""
    types = arrow.types
    if types.is_struct(kind):
        return arrow.struct([field.with_type(_in_microseconds(arrow, field.type)) for field in kind])
    if types.is_map(kind):
        return arrow.map_(kind.key_type, _in_microseconds(arrow, kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind):
        return arrow.large_list(_in_microseconds(arrow, kind.value_type))
    if getattr(kind, "unit", "") != "ns":
        return kind
    return (
        arrow.timestamp("us", kind.tz)
        if types.is_timestamp(kind)
        else arrow.type_for_alias(str(kind).replace("[ns]", "[us]"))
    )


def _plain(value: Any) -> Any:
    """A record with a schema has every field, so a null means that it was not given, and must clear nothing."""
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
