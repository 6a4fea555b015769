"""The version of everything stored. `migrations.py` brings earlier ones up to it."""

from typing import Final

from streams.errors import GoalstreamError

FORMAT_VERSION: Final = 3


def check_format(version: int, where: str) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise GoalstreamError(
            f"{where} holds format version {version} and this goalstream reads up to version {FORMAT_VERSION}: "
            "upgrade goalstream. Nothing was changed."
        )
