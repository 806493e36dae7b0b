"""The stand-in classes that ``modfs run`` registers with fsspec.

They are registered by name, as in ``for_s3``, so each class is made only when fsspec first asks for it.
"""

from __future__ import annotations

from modfs._integrations.fsspec import ModfsFileSystem, stand_in_class


def __getattr__(name: str) -> type[ModfsFileSystem]:
    if not name.startswith("for_"):
        raise AttributeError(name)
    made = globals()[name] = stand_in_class(name.removeprefix("for_"), None, mimic=True)
    return made
