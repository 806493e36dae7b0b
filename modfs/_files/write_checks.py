"""Refuses a write before it starts, if the store could not do all that it asks."""

from __future__ import annotations

from collections.abc import Mapping

from modfs._model.errors import unsupported
from modfs._model.ops import PROPERTIES, WriteRequest
from modfs._store.store import Location


def check_request(location: Location, request: WriteRequest) -> None:
    """Refuses options that the plugin would have to ignore, and text that could inject an HTTP header."""
    store, traits, scheme = location.store, location.store.traits, location.store.connection.scheme
    store.require("create", location.path)
    store.refuse_directory_name(location.path)
    if request.exclusive and request.if_version is not None:
        raise ValueError("mode 'x' needs the file to be absent, so it cannot take if_version")
    if request.exclusive and not traits.exclusive_create:
        raise unsupported(location.url, f"{scheme}:// cannot create a file only if it is absent")
    if request.if_version is not None and not traits.conditional_write:
        raise unsupported(location.url, f"{scheme}:// cannot make a write depend on a version")
    attributes = (request.content_type, request.content_encoding, request.metadata, request.properties)
    if attributes == (None, None, None, None) and not store.properties:
        return
    if request.metadata is not None and not isinstance(request.metadata, Mapping):
        raise TypeError(f"metadata must map str to str, not be a {type(request.metadata).__name__}")
    if request.properties is not None and not isinstance(request.properties, Mapping):
        raise TypeError(f"properties must map str to str, not be a {type(request.properties).__name__}")
    properties = {**store.properties, **(request.properties or {})}
    for name, value in properties.items():
        if name not in PROPERTIES:
            raise ValueError(f"unknown property {name!r}; there are {', '.join(PROPERTIES)}")
        if name not in traits.properties:
            raise unsupported(location.url, f"{scheme}:// cannot store the property {name!r}")
        if not isinstance(value, str) or not value or not value.isprintable():
            raise ValueError(f"the property {name!r} takes one line of text, not {value!r}")
    texts = [text for pair in (request.metadata or {}).items() for text in pair]
    texts += [text for text in (request.content_type, request.content_encoding) if text is not None]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"content_type and metadata take only str, not {type(text).__name__}")
        if any(character in text for character in "\r\n\0"):
            raise ValueError("content_type and metadata cannot hold a line break or a NUL")
    if texts and not traits.attributes:
        raise unsupported(location.url, f"{scheme}:// stores no content type or metadata")
