"""Decides what a copy or a move carries over besides the bytes. A plugin only encodes the result."""

from __future__ import annotations

import dataclasses
import mimetypes
import warnings
from collections.abc import Callable, Mapping

from modfs._model.info import Info
from modfs._model.ops import CONTENT_HEADERS, WriteRequest
from modfs._model.tuning import TUNING
from modfs._model.urls import base_name, redact
from modfs._store.store import Location


@dataclasses.dataclass(frozen=True, kw_only=True)
class CopyOptions(WriteRequest):
    """The options of a copy. The fields inherited from WriteRequest override the source's attributes."""

    #: This gives a file that has no content type the one that its name suggests.
    guess_type: Callable[[str], str | None] | None = None
    #: A download of an object with the Content-Encoding gzip is decompressed.
    inflates: bool = False
    #: A download gets the source's modification time.
    keeps_mtime: bool = True
    #: The source will be deleted, so the copy must keep all of the source's attributes, or fail.
    is_move: bool = False

    @property
    def changes_content_headers(self) -> bool:
        return any((self.content_type, self.content_encoding, self.metadata))

    @property
    def changes_attributes(self) -> bool:
        """A rename would not apply what these options ask for."""
        return bool(self.changes_content_headers or self.properties or self.if_version)


def type_by_name(path: str) -> str | None:
    kind, packing = mimetypes.guess_type(f"/{base_name(path)}")
    if packing:
        return "application/gzip" if packing == "gzip" else f"application/x-{packing}"
    return kind


def inner_type_by_name(path: str) -> str | None:
    """Guesses as s3fs and gcsfs do, which take a.csv.gz for text/csv."""
    return mimetypes.guess_type(f"/{base_name(path)}")[0]


def _is_worth_resuming(source: Location, info: Info) -> bool:
    """Resuming needs a version, which shows that the remaining bytes belong to the same file."""
    return source.store.is_cached and info.version is not None and (info.size or 0) >= TUNING.resumed_bytes


async def keeps_placement(source: Location, target: Location, options: CopyOptions) -> bool:
    """Says whether the target may inherit the source's storage class or encryption."""
    return await source.shares_bucket_with(target) or (options.is_move and source.shares_store_with(target))


async def properties_of_copy(
    source: Location, target: Location, info: Info, options: CopyOptions
) -> Mapping[str, str] | None:
    """Returns all the properties that the target is to have. ``info`` describes the source file.

    A storage class or an encryption key means nothing to another store, and another bucket has defaults of
    its own. A move still takes its key along to another bucket, because it must not weaken the encryption.
    """
    if not target.store.traits.properties:  # The plan's check has refused any that were asked for.
        return None
    names = {*CONTENT_HEADERS, "custom_time"}
    if await source.shares_bucket_with(target):
        names |= {"storage_class", "kms_key", "encryption"}
    elif await keeps_placement(source, target, options):
        names |= {"kms_key", "encryption"}
    # S3 reports AES256 for every object that has no key, and to repeat that would bypass a bucket's default.
    is_same_object = options.is_move and await source.shares_bucket_with(target)
    if info.properties.get("encryption") == "AES256" and not is_same_object:
        names.discard("encryption")
    if options.is_move and source.shares_store_with(target):
        names |= {"acl", "website_redirect"}
    kept = {name: value for name, value in info.properties.items() if name in names}
    return target.store.properties_for(kept, options.properties)


async def request_for_copy(
    source: Location, target: Location, info: Info, options: CopyOptions
) -> WriteRequest:
    """Builds the WriteRequest for a streamed copy. ``info`` describes the source file."""
    request = WriteRequest(
        exclusive=options.exclusive,
        if_version=options.if_version,
        content_type=options.content_type,
        content_encoding=options.content_encoding,
        metadata=options.metadata,
        properties=await properties_of_copy(source, target, info, options),
        size=info.size,
        is_resumable=options.is_resumable and target.store.is_native and _is_worth_resuming(source, info),
        mtime=info.mtime if options.is_move or (options.keeps_mtime and not source.store.is_native) else None,
    )
    if not target.store.traits.attributes:
        if info.content_encoding:
            message = f"{redact(target.url)} cannot record that its bytes are {info.content_encoding}-encoded"
            warnings.warn(message, RuntimeWarning, stacklevel=6)
        return request
    guessed = options.guess_type(source.path) if options.guess_type else None
    return dataclasses.replace(
        request,
        content_type=options.content_type or info.content_type or guessed,
        content_encoding=options.content_encoding or info.content_encoding,
        metadata=info.metadata if options.metadata is None else options.metadata,
    )
