"""The stand-in classes that ``modfs run`` registers with fsspec.

They are registered by their dotted names, so each class is made only when fsspec first asks for it.
"""

from __future__ import annotations

from modfs._integrations.fsspec import ModfsFileSystem, stand_in_class


def __getattr__(name: str) -> type[ModfsFileSystem]:
    if name not in ("S3", "Gs", "Az"):
        raise AttributeError(name)
    made = globals()[name] = stand_in_class(name.lower(), None, mimic=True)
    return made
