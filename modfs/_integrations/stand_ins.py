"""The classes that ``modfs run`` registers with fsspec by name, so that they are made only when used."""

from __future__ import annotations

from modfs._integrations.fsspec import ModfsFileSystem, stand_in_class


def __getattr__(name: str) -> type[ModfsFileSystem]:
    if name not in ("S3", "Gs", "Az"):
        raise AttributeError(name)
    made = globals()[name] = stand_in_class(name.lower(), None, mimic=True)
    return made
