"""Checks the arguments of ``open``, and picks the kind of handle."""

from __future__ import annotations

import codecs
import enum
from collections.abc import Callable, Mapping
from typing import Any

from modfs._files import readers
from modfs._files.writers import open_updater, open_writer
from modfs._model.ops import WriteRequest
from modfs._store.store import Location


class Unset(enum.Enum):
    __module__ = "modfs._pickles"
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "<any>"


def condition(if_version: str | Unset) -> str | None:
    if if_version is Unset.UNSET:
        return None
    if if_version is None or if_version == "":
        raise ValueError(f"if_version is {if_version!r}; leave it out if you want no condition")
    if not isinstance(if_version, str):
        raise TypeError(f"if_version takes the str in Info.version, not {type(if_version).__name__}")
    return if_version


# This maps each spelling of a mode to its kind (r, w, x or a), whether it is binary, and whether it has a +.
_MODES = {
    "".join(letters): (kind, "b" in letters, "+" in letters)
    for kind in "rwxa"
    for form in ("", "b", "t")
    for plus in ("", "+")
    for letters in ((kind, form, plus), (kind, plus, form), (form, kind, plus), (form, plus, kind))
}


def open_location(
    locate: Callable[[str], Location],
    location: Location,
    mode: str,
    buffering: int,
    text: tuple[str | None, str | None, str | None],
    compression: str | None,
    version: str | None,
    content_type: str | None,
    metadata: Mapping[str, str] | None,
    properties: Mapping[str, str] | None,
) -> Any:
    if mode not in _MODES:
        raise ValueError(
            f"invalid mode {mode!r}: use one of r, w, x and a, with b or t, and + on local files"
        )
    kind, binary, updating = _MODES[mode]
    if binary and text != (None, None, None):
        raise ValueError("binary mode takes no encoding, errors or newline")
    as_text = None if binary else text_options(buffering, *text)
    if (kind == "r" or updating) and (content_type is not None or metadata is not None or properties):
        raise ValueError(f"content_type, metadata and properties are for modes w, x and a, not {mode!r}")
    if location.version_id and (kind != "r" or updating):
        raise ValueError("an old version can only be read")
    if updating:
        if compression or version:
            raise ValueError("mode '+' takes no compression or if_version")
        return open_updater(location, kind, buffering, as_text)
    if kind != "r":
        request = WriteRequest(
            exclusive=kind == "x",
            if_version=version,
            content_type=content_type,
            metadata=metadata,
            properties=properties,
        )
        return open_writer(location, kind, buffering, as_text, compression, request)
    if location.store.is_native:
        return readers.open_native(location, buffering, as_text, compression, version)
    return readers.open_remote(locate, location, as_text, compression, version)


def text_options(
    buffering: int, encoding: str | None, errors: str | None, newline: str | None
) -> readers.Text:
    """Checks the text options first, so that a bad one cannot fail after a file has been truncated."""
    if buffering == 0:
        raise ValueError("text mode cannot be unbuffered")
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise ValueError(f"illegal newline value {newline!r}")
    if encoding not in (None, "locale"):
        codecs.lookup(encoding)
    return readers.Text(encoding or "utf-8", errors, newline)
