"""What is known about a file or a directory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from modfs._model.urls import name_of, redact


class _Nothing(dict[str, str]):
    """The empty mapping that is the default for an Info. All Infos share it, so it refuses changes.

    An Info from an older pickle that lacks such a field also gets this default, from the class.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        return 0  # A dataclass accepts only a hashable default.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return dict, ()

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("an Info cannot be changed; pass checksums and properties when you make it")

    __setitem__ = __ior__ = setdefault = update = _refuse


_NOTHING = _Nothing()


@dataclass(frozen=True, kw_only=True, repr=False, init=False)
class Info:
    """What is known about a file or a directory.

    A field is ``None`` if the back end does not know it. ``mtime`` is in seconds since the epoch.
    """

    __module__ = "modfs"

    url: str = ""
    name: str = ""
    is_dir: bool = False
    size: int | None = None
    mtime: float | None = None
    version: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    metadata: Mapping[str, str] | None = field(default=None, hash=False)
    #: This maps each kind of checksum to its value in hex. It holds only checksums that are known to cover
    #: the whole stored object.
    checksums: Mapping[str, str] = field(default=_NOTHING, compare=False)
    #: These are the properties that a write can set, as far as the store reports them.
    properties: Mapping[str, str] = field(default=_NOTHING, compare=False)
    #: This identifies the version permanently, in a store that keeps old versions.
    version_id: str | None = field(default=None, compare=False)
    #: This is the random id that modfs stored with the write, if it did. A plugin reports it for ``Commit``.
    write_id: str | None = field(default=None, compare=False)

    # We write ``__init__`` by hand because it runs for each listed key. The ``__init__`` that a frozen
    # dataclass generates takes four times as long.
    def __init__(
        self, *, url: str = "", name: str = "", is_dir: bool = False, size: int | None = None,
        mtime: float | None = None, version: str | None = None, content_type: str | None = None,
        content_encoding: str | None = None, metadata: Mapping[str, str] | None = None,
        checksums: Mapping[str, str] = _NOTHING, properties: Mapping[str, str] = _NOTHING,
        version_id: str | None = None, write_id: str | None = None,
    ) -> None:  # fmt: skip
        fields = {
            "url": url, "name": name, "is_dir": is_dir, "size": size, "mtime": mtime, "version": version,
            "content_type": content_type, "content_encoding": content_encoding, "metadata": metadata,
            "checksums": checksums, "properties": properties, "version_id": version_id, "write_id": write_id,
        }  # fmt: skip
        object.__setattr__(self, "__dict__", fields)

    def __repr__(self) -> str:
        shown = {**vars(self), "url": redact(self.url), "write_id": None}
        known = (
            f"{name}={value!r}"
            for name, value in shown.items()
            if value is not None and (value or name not in _MAPPINGS)
        )
        return f"Info({', '.join(known)})"


_MAPPINGS = ("checksums", "properties")
DIRECTORY = Info(is_dir=True, size=0)
# Where only names are wanted, all files share this Info, which saves most of a long listing's memory.
SOME_FILE = Info()
# This stands for a key that ends in a slash but is not empty. It equals DIRECTORY, so test for it with
# ``is``.
MARKER_WITH_DATA = Info(is_dir=True, size=0)


def located(info: Info, url: str, name: str | None = None) -> Info:
    """Returns a caller's own copy of a plugin's Info. It runs once per listed key, so it skips __init__."""
    result = object.__new__(Info)
    object.__setattr__(result, "__dict__", fields := info.__dict__.copy())
    fields["url"] = url
    fields["name"] = name_of(url) if name is None else name
    if info.is_dir:
        fields["size"] = 0
    if info.metadata is not None:
        fields["metadata"] = dict(info.metadata)
    fields["checksums"], fields["properties"] = {**info.checksums}, {**info.properties}
    return result
