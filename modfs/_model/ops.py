"""The contract between the core and a plugin. ``modfs.plugin`` publishes these names."""

from __future__ import annotations

import abc
import functools
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from modfs._model.info import Info

API_VERSION = 1
CONTENT_HEADERS = ("cache_control", "content_disposition", "content_language")
PROPERTIES = (*CONTENT_HEADERS, "storage_class", "kms_key", "encryption", "acl", "custom_time")
_ENCRYPTION = ("kms_key", "encryption")

Buffer = bytes | bytearray | memoryview
_Result = TypeVar("_Result")


def as_bytes_view(data: Any) -> memoryview:
    """The length of a view counts its items, which may be wider than a byte. That of the result does not."""
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def with_properties(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Adds properties up. A KMS key and a kind of encryption go together, so a new one drops the other."""
    is_reencrypted = "kms_key" in new or new.get("encryption", old.get("encryption")) != old.get("encryption")
    kept = {name: value for name, value in old.items() if not (is_reencrypted and name in _ENCRYPTION)}
    if "kms_key" in old and "kms_key" not in new and new.get("encryption", "").startswith("aws:kms"):
        kept["kms_key"] = old["kms_key"]  # that kind takes a key, and must not fall back on the account's
    if "kms_key" in new and old.get("encryption") == "aws:kms:dsse":  # another key must not mean fewer layers
        kept["encryption"] = old["encryption"]
    return kept | dict(new)


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    """Asks for ``length`` bytes at ``start``; fewer, or none, are right at the end of the file.

    With a ``version``, either refuse another with FileChangedError or just report the version that
    you read: the core compares them. ``timeout`` is how long this try may go without progress.
    """

    start: int
    length: int
    version: str | None = None
    timeout: float = 30.0
    #: An old version to read. It is set only for a plugin that has the op ``versions``.
    version_id: str | None = None


class DirectRead(ReadRequest):
    """The ReadRequest that the core makes. It also tells the HTTP kit how to receive the body.

    The extra values are no dataclass fields. So if a plugin derives another request from this one with
    ``dataclasses.replace``, they are left out, and that request cannot write into the core's memory.
    """

    __slots__ = ("into", "suffix")
    #: Where the body may be received, to save a copy.
    into: memoryview | None
    #: If it is not 0, so many of the file's last bytes are wanted in place of the range.
    suffix: int

    def __init__(
        self, *, start: int, length: int, version: str | None = None, timeout: float = 30.0,
        version_id: str | None = None, into: memoryview | None = None, suffix: int = 0,
    ) -> None:  # fmt: skip
        vars(self).update(start=start, length=length, version=version, timeout=timeout, version_id=version_id)
        object.__setattr__(self, "into", into)
        object.__setattr__(self, "suffix", suffix)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(ReadRequest, **vars(self)), ()


class Received:
    """The body of a Download from the HTTP kit: what has arrived, and the failure that cut it short if any.

    If ``data`` is a memoryview, it lies in the request's ``into`` already.
    """

    __slots__ = ("data", "failure", "waited")

    def __init__(self, data: Buffer, failure: OSError | None, waited: float) -> None:
        self.data, self.failure = data, failure
        #: The seconds from the request to the first byte of the reply.
        self.waited = waited

    def __iter__(self) -> Iterator[Buffer]:
        if self.data:
            yield self.data
        if self.failure:
            raise self.failure


@dataclass(frozen=True, kw_only=True)
class Download:
    """The whole file's ``info``, and the ``body`` that was asked for, from the same version.

    A body is bytes or an iterable of pieces. The core is done with a piece before it takes the next,
    and calls the iterable's ``close`` if it has one.

    ``whole`` says that the body is the entire file, whatever was asked: the core then spools it once.
    ``span`` is the (start, stop) that the store confirmed. It may stop early, and it lets the core
    resume a body that is cut instead of asking for all of it again.
    """

    info: Info
    body: Buffer | Iterable[Buffer]
    whole: bool = False
    span: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class ListRequest:
    """``prefix`` and ``limit`` are hints: only names that start so are wanted, and perhaps only so many.

    So is ``names_only``: an Info then needs no more than ``name`` and ``is_dir``. ``token`` is the last
    Page's ``next_token``.
    """

    prefix: str = ""
    limit: int | None = None
    names_only: bool = False
    token: str | None = None


@dataclass(frozen=True, kw_only=True)
class Page:
    """One part of a listing. The core retries it alone, and asks for more while there is a token."""

    entries: Sequence[Info]
    next_token: str | None = None


@dataclass(frozen=True, kw_only=True)
class WriteRequest:
    """The conditions hold at commit, and are set only where the Traits say that they are enforced.

    ``exclusive`` fails with FileExistsError if there is a file. ``if_version`` fails with
    FileChangedError if there is none, or one at another version.
    """

    exclusive: bool = False
    if_version: str | None = None
    content_type: str | None = None
    content_encoding: str | None = None
    metadata: Mapping[str, str] | None = None
    #: Only those that the Traits name.
    properties: Mapping[str, str] | None = None
    #: A hint: how many bytes are likely to be written.
    size: int | None = field(default=None, compare=False)
    #: A hint: the modification time to give the file, in a store that lets a writer choose it.
    mtime: float | None = field(default=None, compare=False)
    #: A hint for an upload that has a ``file``: keep that under a name, so that it outlives a killed process,
    #: and hand over the one that an earlier process has left, as it is.
    is_resumable: bool = field(default=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class AppendRequest(WriteRequest):
    """``base`` is the file to extend. With a native ``open``, it is None except after a ``sync``."""

    base: Info | None = None


@dataclass(frozen=True, kw_only=True)
class CopyRequest:
    """For a copy or a rename. ``source`` is what ``stat`` just returned: move that version or fail."""

    source: Info
    exclusive: bool = False
    #: To set in place of the source's own. Only those that the Traits name.
    properties: Mapping[str, str] | None = None
    #: An old version to copy, as in ReadRequest.
    version_id: str | None = None
    #: The source is about to be deleted. So keep its ACL, tags and encryption, or fail before any change.
    is_move: bool = False


@dataclass(frozen=True, kw_only=True)
class DeleteRequest:
    """``if_version`` asks for FileChangedError at another version, where the store can tell."""

    if_version: str | None = None


@dataclass(frozen=True, kw_only=True)
class SignRequest:
    """Asks for a web address that allows ``method``, GET or PUT, for ``expires`` seconds."""

    method: str
    expires: int


class Upload(abc.ABC):
    """A file being written. Nobody sees any of it before ``commit``."""

    #: An operating system file behind the upload, which gives the handle seek and fileno.
    file: io.FileIO | None = None
    #: True where bytes take effect as they are written, as in a pipe.
    in_place: bool = False

    @abc.abstractmethod
    def write(self, data: memoryview) -> object:
        """Takes all of the data, which is valid only during the call."""

    @abc.abstractmethod
    def commit(self) -> Info:
        """Publishes the file. It is called again after a TransientError."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Discards everything. It also follows a failed write or commit."""


class BufferedUpload(Upload):
    """An Upload for a store that takes a file in one piece: ``put`` gets the bytes at commit."""

    def __init__(self, put: Callable[[bytes], Info]) -> None:
        self._put = put
        self._buffer = io.BytesIO()

    def write(self, data: memoryview) -> None:
        self._buffer.write(data)

    def commit(self) -> Info:
        return self._put(self._buffer.getvalue())

    def abort(self) -> None:
        self._buffer.close()


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the slots cannot say."""

    #: Every file has a version, which changes whenever its bytes do.
    versions: bool = False
    #: ``exclusive`` is enforced.
    exclusive_create: bool = False
    #: ``if_version`` is enforced on writes.
    conditional_write: bool = False
    #: Content type, content encoding and metadata are stored.
    attributes: bool = False
    #: A path's first segment is a bucket, which only the ops for buckets make or remove.
    buckets: bool = False
    #: Directories are real, yet a write creates the missing ones.
    creates_parents: bool = False
    #: Readers see the old file or the new one while a commit runs.
    atomic_commit: bool = True
    #: False for a store as fast as RAM, which then skips the caches.
    cacheable: bool = True
    #: ``stat`` may report checksums that ``read`` and ``list`` leave out.
    checksums: bool = False
    #: Set it if the store keeps whatever checksum an uploader claims. ``sync`` then takes none as proof. The
    #: text ends the error for a mismatch, and tells the user what to do about a wrong one.
    unverified_checksums: str | None = None
    #: The names of the properties that writes and copies heed.
    properties: tuple[str, ...] = ()
    #: A path's first segment names a server. No op is then given paths on two of them.
    hosts: bool = False
    #: With real directories: the core looks before and after the ops, to raise as POSIX would.
    derive_errors: bool = False


Listing = Iterable[Info] | Page


@dataclass(frozen=True, kw_only=True)
class Ops:
    """A store's operations. An empty slot is derived from the others, or is unsupported.

    A path is all that follows ``scheme://``. Ops are called from many threads at once.
    """

    # Readable
    stat: Callable[[str], Info] | None = None
    read: Callable[[str, ReadRequest], Download] | None = None
    # Complete
    list: Callable[[str, ListRequest], Listing] | None = None
    create: Callable[[str, WriteRequest], Upload] | None = None
    delete: Callable[[str, DeleteRequest], object] | None = None
    # Real directories
    mkdir: Callable[[str], object] | None = None
    rmdir: Callable[[str], object] | None = None
    # Buckets
    list_buckets: Callable[[], Iterable[Info]] | None = None
    make_bucket: Callable[[str], object] | None = None
    remove_bucket: Callable[[str], object] | None = None
    # Symbolic links
    is_link: Callable[[str], bool] | None = None
    real_path: Callable[[str], str] | None = None
    # Fast paths
    open: Callable[[str, str], tuple[io.FileIO, Info]] | None = None
    walk: Callable[[str], Iterator[tuple[str, Sequence[str], Sequence[str]]]] | None = None
    list_recursive: Callable[[str, ListRequest], Listing] | None = None
    copy: Callable[[str, str, CopyRequest], object] | None = None
    rename: Callable[[str, str, CopyRequest], object] | None = None
    append: Callable[[str, AppendRequest], Upload] | None = None
    delete_many: Callable[[Sequence[str]], Mapping[str, OSError]] | None = None
    # History: all the versions of a file, newest first, and one of them by its id
    versions: Callable[[str], Sequence[Info]] | None = None
    stat_version: Callable[[str, str], Info] | None = None
    sign: Callable[[str, SignRequest], str] | None = None
    # For `modfs doctor`: whose credentials a request for the path carries, with no secret
    caller: Callable[[str], str] | None = None
    # Life cycle
    close: Callable[[], object] | None = None
    after_fork: Callable[[], object] | None = None

    traits: Traits = field(default_factory=Traits)
    #: Names the store behind the paths, such as its endpoint. The disk cache needs it.
    store_id: str | None = None
    #: For a store that has several endpoints: a name that is the same for all. The default is ``store_id``.
    identity: str | None = None


class Context(Protocol):
    """What the core lends to a plugin."""

    @property
    def timeout(self) -> float:
        """The seconds that a request may go without progress."""

    def retry(self, attempt: Callable[[], _Result], /) -> _Result:
        """Runs one step of a longer op, such as a part of an upload, under the core's retry policy."""

    def submit(self, task: Callable[[], _Result], /) -> Future[_Result]:
        """Runs a task on a worker thread."""

    def record_request(self, description: str, /) -> None:
        """Counts and logs one request. Without it, each call of an op counts as one."""


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """Binds a scheme to its Ops, or to ``connect(context, **options)``, which returns them.

    The keyword arguments of ``connect`` are the scheme's options. It runs on first use, and again in a
    forked child unless the Ops have ``after_fork``.
    """

    scheme: str
    ops: Ops | Callable[..., Ops]
    # Not API_VERSION: a plugin that says nothing was written for the first one.
    api_version: int = 1
    #: The options that say who the caller is. They are replaced as a group, and stay with their endpoint.
    #: By default the usual names are assumed, such as ``token`` and ``password``.
    credential_options: tuple[str, ...] | None = None
    #: Returns the part of some options that says where the store is. By default that is the usual names,
    #: such as ``endpoint`` and ``host``.
    endpoint_in: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    #: For a store whose paths can be written in several ways. Given a path and its options, it returns the
    #: path in one standard form, and then any less exact forms by which a prefix may also cover it.
    spellings: Callable[[str, Mapping[str, Any]], Sequence[str]] | None = None


for _public in (
    AppendRequest,
    BufferedUpload,
    CopyRequest,
    DeleteRequest,
    Download,
    ListRequest,
    Ops,
    Page,
    Plugin,
    ReadRequest,
    SignRequest,
    Traits,
    WriteRequest,
):
    _public.__module__ = "modfs.plugin"  # where pickles will look for it
