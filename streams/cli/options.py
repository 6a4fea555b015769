"""Makes an option, a GOALSTREAM_* variable and a TOML line of every setting."""

import dataclasses
import difflib
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar

import click

from models.goals.settings import GoalSettings
from models.options import DAY, HOUR, MEGABYTE, MINUTE, SECOND, name_of
from models.ranking.settings import RankingSettings
from models.sessions.rules import SessionRules
from streams.errors import GoalstreamError
from streams.settings import (
    AlertSettings,
    ClockSettings,
    FormatSettings,
    KafkaSettings,
    PipelineSettings,
    RedisSettings,
    Retention,
    ServerSettings,
    WorkerSettings,
)

T = TypeVar("T")
Decorated = TypeVar("Decorated", bound=Callable[..., Any])

GROUPS: Final = (PipelineSettings, KafkaSettings, RedisSettings, AlertSettings, WorkerSettings, ServerSettings)
FOLDER: Final = click.Path(file_okay=False, path_type=Path)


class Quantity(click.ParamType):
    """A positive number with a unit."""

    def __init__(self, name: str, units: dict[str, int], plain: str, most: int, examples: str) -> None:
        """A number with no unit is in the `plain` one."""
        self.name = name
        self._units = units
        self._sizes = {unit.lower(): size for unit, size in units.items()} | {"": units[plain]}
        self._most = most
        self._examples = examples

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]*)", str(value).strip().lower())
        amount = round(float(found[1]) * self._sizes.get(found[2], 0)) if found else 0
        if not 0 < amount <= self._most:
            self.fail(f"{value!r} is not a {self.name} such as {self._examples}", param, ctx)
        return amount

    def spell(self, amount: int) -> str:
        return next(f"{amount // size}{unit}" for unit, size in self._units.items() if not amount % size)


DURATION: Final = Quantity(
    "duration", {"d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": 1}, "s", 36500 * DAY, "250ms, 30s, 5m, 2h or 14d"
)
_BYTES: Final = {"GB": 1000 * MEGABYTE, "MB": MEGABYTE, "KB": 1000, "B": 1, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_QUANTITIES: Final = {"ms": DURATION, "bytes": Quantity("size", _BYTES, "B", 2**60, "200KB, 512MB or 4GB")}


_SECTIONS: Final = {
    "Reading logs": FormatSettings,
    "Listening": ServerSettings,
    "Kafka": KafkaSettings,
    "Redis": RedisSettings,
    "Workers": WorkerSettings,
    "Alerts": AlertSettings,
    "Re-ranking": RankingSettings,
    "Goals": GoalSettings,
    "Sessions": SessionRules,
    "The clock": ClockSettings,
    "Retention": Retention,
}
_COMMON: Final = ("kafka", "redis", "port", "rerank")


class Sectioned(click.Command):
    """Its help has the command's own options and the common settings first, and then the other settings by job."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        titles = {option_name(field): title for title, group in _SECTIONS.items() for field in leaves(group)}
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *_SECTIONS)}
        for parameter in self.get_params(ctx):
            name = parameter.opts[0].removeprefix("--")
            is_setting = parameter.envvar and name not in _COMMON
            if row := parameter.get_help_record(ctx):
                sections[titles.get(name, "Options") if is_setting else "Options"].append(row)
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def option(name: str, **details: Any) -> Callable[[Decorated], Decorated]:
    """An option that a variable or the TOML file can also set."""
    return click.option(f"--{name}", envvar=f"GOALSTREAM_{name.upper().replace('-', '_')}", **details)


def settings_options(*groups: type) -> Callable[[Decorated], Decorated]:
    def decorate(command: Decorated) -> Decorated:
        for field in reversed([field for group in groups for field in leaves(group)]):
            command = option(
                option_name(field), help=field.metadata["about"], show_default=field.repr, **_typed(field)
            )(command)
        about = "A TOML file of settings, named as the options are."
        path = click.Path(exists=True, dir_okay=False, path_type=Path)
        if any(parameter.name == "config" for parameter in getattr(command, "__click_params__", ())):
            return command
        return option("config", type=path, is_eager=True, expose_value=False, callback=_read_toml, help=about)(command)

    return decorate


def build(group: type[T], values: dict[str, Any]) -> T:
    """A settings object from the values of its options."""
    arguments = {
        field.name: build(field.type, values) if _is_group(field) else values[option_name(field).replace("-", "_")]
        for field in _fields(group)
    }
    if group is RedisSettings:
        arguments["redis_prefix"] = values["redis_prefix"] or values["group"]
    return group(**arguments)


def from_keywords(group: type[T], keywords: dict[str, object]) -> T:
    """A settings object from Python's keyword arguments, which are checked as the options are."""
    words = []
    for name, given in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                words.append(flag if value is True else f"{flag}={value}")
    try:
        return build(group, settings_options(group)(click.Command("open")).make_context("open", words).params)
    except click.UsageError as error:
        raise GoalstreamError(error.format_message()) from None


def require(values: dict[str, Any], *names: str) -> None:
    for name in names:
        if not values[name]:
            raise click.UsageError(f"Missing option '--{name}' (or GOALSTREAM_{name.upper()}).")


def given_more_directly(values: dict[str, Any], first: str, second: str) -> str | None:
    """Which of two alternatives was meant: an option wins over a variable, and a variable over the file."""
    context = click.get_current_context()
    sources = {name: context.get_parameter_source(name) or 0 for name in (first, second) if values[name]}
    if len(set(sources.values())) < len(sources):
        raise click.UsageError(f"Give --{first} or --{second}, not both.")
    return min(sources, key=sources.__getitem__, default=None)


def leaves(group: type) -> list[dataclasses.Field[Any]]:
    return [leaf for field in _fields(group) for leaf in (leaves(field.type) if _is_group(field) else [field])]


def option_name(field: dataclasses.Field[Any]) -> str:
    return name_of(field.name)


def _quantity(field: dataclasses.Field[Any]) -> Quantity | None:
    return _QUANTITIES.get(field.name.rpartition("_")[2])


def _typed(field: Any) -> dict[str, Any]:
    kind: Any = str
    if quantity := _quantity(field):
        return {"type": quantity, "default": quantity.spell(field.default)}
    if field.metadata["choices"]:
        kind = click.Choice(field.metadata["choices"], case_sensitive=False)
    elif field.type is bool:
        return {"is_flag": True}
    elif field.type is int:
        kind = click.IntRange(min=1 if field.default else 0)
    elif field.type is float:
        kind = click.FloatRange(0, field.metadata["most"])
    elif isinstance(field.default, tuple):
        return {"multiple": True, "default": field.default}
    return {"type": kind, "default": field.default}


def _fields(group: Any) -> tuple[Any, ...]:
    return dataclasses.fields(group)


def _is_group(field: dataclasses.Field[Any]) -> bool:
    return dataclasses.is_dataclass(field.type)


def _read_toml(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        lines = {key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()}
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise click.BadParameter(f"{path} is not TOML in UTF-8: {error}") from None
    # One file serves every command, so it may hold settings that this one does not take.
    known = {"data", "out", "partitions", "replication"}
    known |= {option_name(field).replace("-", "_") for group in GROUPS for field in leaves(group)}
    known |= {parameter.name for parameter in context.command.params if parameter.name and parameter.envvar}
    repeatable = {parameter.name for parameter in context.command.params if parameter.multiple}
    for key, value in lines.items():
        if key not in known:
            hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(key, known, 1))
            raise click.BadParameter(f"{path} has no use for {key}{hint}")
        parts = list(map(str, value if isinstance(value, list) else [value]))
        lines[key] = parts if key in repeatable else ",".join(parts)
    context.default_map = lines
