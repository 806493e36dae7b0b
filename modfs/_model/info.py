"""What is known about a file or a directory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from modfs._model.urls import base_name, redact


@dataclass(frozen=True, kw_only=True, repr=False)
class Info:
    """What a back end does not know is ``None``. ``mtime`` is in seconds since the epoch."""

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

    def __repr__(self) -> str:
        shown = {**vars(self), "url": redact(self.url)}
        known = (f"{name}={value!r}" for name, value in shown.items() if value is not None)
        return f"Info({', '.join(known)})"


DIRECTORY = Info(is_dir=True, size=0)


def located(info: Info, url: str, name: str | None = None) -> Info:
    """Returns a caller's own copy of a plugin's Info. It runs once per listed key, so it skips __init__."""
    result = object.__new__(Info)
    fields = vars(result)
    fields.update(vars(info))
    fields["url"] = url
    fields["name"] = base_name(redact(url).removesuffix("?***")) if name is None else name
    if info.is_dir:
        fields["size"] = 0
    if info.metadata is not None:
        fields["metadata"] = dict(info.metadata)
    return result
