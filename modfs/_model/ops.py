"""The contract between the core and a plugin. ``modfs.plugin`` publishes these names."""

from __future__ import annotations

import abc
import functools
import io
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

from modfs._model.info import Info

API_VERSION = 1
CONTENT_HEADERS = ("cache_control", "content_disposition", "content_language")
PROPERTIES = (
    *CONTENT_HEADERS,
    "storage_class",
    "kms_key",
    "encryption",
    "acl",
    "custom_time",
    "website_redirect",
)
_ENCRYPTION = ("kms_key", "encryption")

Buffer = bytes | bytearray | memoryview
_Result = TypeVar("_Result")


def as_bytes_view(data: Any) -> memoryview:
    """Returns a flat view of bytes, whose length counts bytes even if the data has wider items."""
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def replaced(value: _Result, /, **changes: object) -> _Result:
    """Works like ``dataclasses.replace`` on the plain values of this module, in a fifth of the time."""
    result = object.__new__(type(value))
    object.__setattr__(result, "__dict__", {**vars(value), **changes})
    return result


def with_properties(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Returns the old properties, updated with the new ones.

    A KMS key and a kind of encryption belong together, so changing either normally drops the other.
    """
    is_reencrypted = "kms_key" in new or new.get("encryption", old.get("encryption")) != old.get("encryption")
    kept = {name: value for name, value in old.items() if not (is_reencrypted and name in _ENCRYPTION)}
    if "kms_key" in old and "kms_key" not in new and new.get("encryption", "").startswith("aws:kms"):
        # This kind of encryption takes a key, and must not fall back on the account's default key.
        kept["kms_key"] = old["kms_key"]
    # A change of key must not turn two layers of encryption into one.
    if "kms_key" in new and old.get("encryption") == "aws:kms:dsse":
        kept["encryption"] = old["encryption"]
    return kept | dict(new)


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    """Asks for ``length`` bytes at ``start``. At the end of the file, a plugin may return fewer or none.

    If ``version`` is set and the file is at another one, either raise FileChangedError or just report the
    version that you read, since the core compares them. ``timeout`` is how long this try may go without
    progress.
    """

    start: int
    length: int
    version: str | None = None
    timeout: float = 30.0
    #: This names an old version to read. It is set only for a plugin that has the op ``versions``.
    version_id: str | None = None


class DirectRead(ReadRequest):
    """The ReadRequest that the core makes. It also tells the HTTP client how to receive the body.

    The extra values are not dataclass fields. So if a plugin derives another request from this one with
    ``dataclasses.replace``, they are left out, and that request cannot write into the core's memory.
    """

    __slots__ = ("into", "suffix")
    #: The body may be received straight into this buffer, to save a copy.
    into: memoryview | None
    #: If this is not 0, the request is for this many bytes at the end of the file, instead of the range.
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
    """The body of a Download from the HTTP client: what has arrived, and any failure that cut it short.

    If ``data`` is a memoryview, it lies in the request's ``into`` already.
    """

    __slots__ = ("data", "failure", "waited")

    def __init__(self, data: Buffer, failure: OSError | None, waited: float) -> None:
        self.data, self.failure = data, failure
        #: This is the time in seconds from the request to the first byte of the reply.
        self.waited = waited

    def __iter__(self) -> Iterator[Buffer]:
        if self.data:
            yield self.data
        if self.failure:
            raise self.failure


@dataclass(frozen=True, kw_only=True)
class Download:
    """The whole file's ``info``, and the ``body`` that was asked for, from the same version.

    A body is bytes or an iterable of pieces, which may be async. The core is done with a piece before it
    takes the next, and calls the iterable's ``close`` if it has one.

    ``whole`` says that the body is the entire file, whatever range was asked for. The core then keeps it
    for the handle's later reads. ``span`` is the (start, stop) that the store says it is sending, which may
    be less than was asked for. If the body is cut off, ``span`` lets the core ask for only the rest.
    ``is_described`` says that ``info`` has all that ``stat`` would give, so the core need not ask for more.
    """

    info: Info
    body: Buffer | Iterable[Buffer] | AsyncIterable[Buffer]
    whole: bool = False
    span: tuple[int, int] | None = None
    is_described: bool = False


@dataclass(frozen=True, kw_only=True)
class ListRequest:
    """Asks for a listing. ``token`` is the previous Page's ``next_token``.

    The other fields are hints. Only names that start with ``prefix`` are wanted, and perhaps only ``limit``
    of them. With ``names_only``, an Info needs no more than ``name`` and ``is_dir``. A store with the trait
    ``ordered_listing`` is also told to begin at the name ``start``, or just after it.
    """

    prefix: str = ""
    limit: int | None = None
    names_only: bool = False
    token: str | None = None
    start: str = ""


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
    #: This holds only properties that ``Traits.properties`` names.
    properties: Mapping[str, str] | None = None
    #: This is a hint of how many bytes are likely to be written.
    size: int | None = field(default=None, compare=False)
    #: This is a hint of the modification time to give the file, in a store that lets a writer choose it.
    mtime: float | None = field(default=None, compare=False)
    #: This hint is for a plugin that stages its uploads in local files, and sets ``Upload.file``. It asks for
    #: a staging file with a fixed name, and for one that a killed process left to be reused with its bytes.
    is_resumable: bool = field(default=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class AppendRequest(WriteRequest):
    """``base`` is the file to extend.

    For a plugin that has the op ``open``, ``base`` can be None. The plugin then appends to whatever is at the
    path, and creates the file if it is missing.
    """

    base: Info | None = None


@dataclass(frozen=True, kw_only=True)
class CopyRequest:
    """Asks for a copy or a rename.

    ``source`` is the file's Info, and the plugin must copy or move that version, or fail. It comes from
    ``stat``, or from the listing when a tree is copied. If your listings leave out the metadata and you
    declare ``Traits.properties``, ``source.metadata`` can be None. Ask the store for it if you need it.
    """

    source: Info
    exclusive: bool = False
    #: These are all the properties that a copy is to have, of those that ``Traits.properties`` names. If
    #: ``source.metadata`` is None they lack the source's content headers, which a copy always keeps.
    properties: Mapping[str, str] | None = None
    #: This names an old version to copy, as in ReadRequest.
    version_id: str | None = None
    #: The source is about to be deleted. So keep its ACL, tags and encryption, or fail before any change.
    is_move: bool = False


@dataclass(frozen=True, kw_only=True)
class DeleteRequest:
    """If the file is not at ``if_version`` and the store can tell, the op raises FileChangedError."""

    if_version: str | None = None
    #: This is a hint that the core has just seen the file, at ``if_version`` if that is set.
    was_seen: bool = field(default=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class SignRequest:
    """Asks for a web address that allows ``method``, GET or PUT, for ``expires`` seconds."""

    method: str
    expires: int


class Upload(abc.ABC):
    """A file being written. Nobody sees any of it before ``commit``."""

    #: If an operating system file is behind the upload, setting it here gives the handle seek and fileno.
    file: io.FileIO | None = None
    #: This is true if bytes take effect as they are written, as in a pipe.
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


class AsyncUpload(abc.ABC):
    """An Upload whose methods are awaited."""

    @abc.abstractmethod
    async def write(self, data: memoryview) -> object: ...

    @abc.abstractmethod
    async def commit(self) -> Info: ...

    @abc.abstractmethod
    async def abort(self) -> None: ...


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
    """The facts about a store that the core cannot infer from which ops it has."""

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
    #: Set this to False for a store that is as fast as RAM, so that its reads skip the caches.
    cacheable: bool = True
    #: ``stat`` may report checksums that ``read`` and ``list`` leave out.
    checksums: bool = False
    #: Set this to a message if the store keeps whatever checksum an uploader claims. ``sync`` then takes no
    #: checksum as proof. The message is appended to the error for a mismatch, and tells the user what to do
    #: about a wrong checksum.
    unverified_checksums: str | None = None
    #: Writes and copies apply the properties with these names.
    properties: tuple[str, ...] = ()
    #: A path's first segment names a server. The paths in one call, such as ``copy``, are all on one server.
    hosts: bool = False
    #: The core checks paths before and after the ops, to raise the errors that POSIX would. This is only for
    #: a store with real directories.
    derive_errors: bool = False
    #: Listings come in Pages, in byte order, and can begin at any name. A long one is then split into ranges.
    ordered_listing: bool = False


Listing = Iterable[Info] | Page
#: An op that is ``async def`` gives its result when it is awaited.
Gives: TypeAlias = _Result | Awaitable[_Result]


@dataclass(frozen=True, kw_only=True)
class Ops:
    """A store's operations. An empty slot is derived from the others, or is unsupported.

    A path is all that follows ``scheme://``. Blocking ops are called from many threads at once. Those that
    are ``async def`` run on modfs's own event loop.
    """

    # These ops make a store readable.
    stat: Callable[[str], Gives[Info]] | None = None
    read: Callable[[str, ReadRequest], Gives[Download]] | None = None
    # These ops complete the basic set.
    list: Callable[[str, ListRequest], Gives[Listing]] | None = None
    create: Callable[[str, WriteRequest], Gives[Upload | AsyncUpload]] | None = None
    delete: Callable[[str, DeleteRequest], object] | None = None
    # These ops are for a store with real directories.
    mkdir: Callable[[str], object] | None = None
    rmdir: Callable[[str], object] | None = None
    # These ops are for a store with buckets.
    list_buckets: Callable[[], Gives[Iterable[Info]]] | None = None
    make_bucket: Callable[[str], object] | None = None
    remove_bucket: Callable[[str], object] | None = None
    # These ops are for a store with symbolic links.
    is_link: Callable[[str], Gives[bool]] | None = None
    real_path: Callable[[str], str] | None = None
    # These ops are optional fast paths.
    open: Callable[[str, str], tuple[io.FileIO, Info]] | None = None
    walk: Callable[[str], Iterator[tuple[str, Sequence[str], Sequence[str]]]] | None = None
    list_recursive: Callable[[str, ListRequest], Gives[Listing]] | None = None
    copy: Callable[[str, str, CopyRequest], object] | None = None
    rename: Callable[[str, str, CopyRequest], object] | None = None
    append: Callable[[str, AppendRequest], Gives[Upload | AsyncUpload]] | None = None
    delete_many: Callable[[Sequence[str]], Gives[Mapping[str, OSError]]] | None = None
    # These two ops return all the versions of a file, newest first, and one version by its id.
    versions: Callable[[str], Gives[Sequence[Info]]] | None = None
    stat_version: Callable[[str, str], Gives[Info]] | None = None
    sign: Callable[[str, SignRequest], Gives[str]] | None = None
    # This op tells `modfs doctor` whose credentials a request for the path carries. It reveals no secret.
    caller: Callable[[str], str] | None = None
    # These ops manage the store's life cycle.
    close: Callable[[], object] | None = None
    after_fork: Callable[[], object] | None = None

    traits: Traits = field(default_factory=Traits)
    #: This names the store behind the paths, for example by its endpoint. The disk cache needs it.
    store_id: str | None = None
    #: If a store has several endpoints, this is a name that is the same for all. It defaults to ``store_id``.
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

    async def retry_async(self, attempt: Callable[[], Awaitable[_Result]], /) -> _Result:
        """Is ``retry`` for an async op."""

    async def submit_async(self, task: Callable[[], _Result], /, *, imports: bool = False) -> _Result:
        """Runs blocking code for an async op, on a worker. A fork waits for a task that ``imports``."""

    async def share_async(self, key: Hashable, compute: Callable[[], Awaitable[_Result]], /) -> _Result:
        """Lets the async ops that ask for one key at the same time share one ``compute()``."""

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
    # The default is not API_VERSION, because a plugin that states no version was written for the first one.
    api_version: int = 1
    #: These are the names of the options that hold credentials. When tables of options are merged, all the
    #: credentials come from one table, and none is carried over to another endpoint. By default the usual
    #: names are assumed, such as ``token`` and ``password``.
    credential_options: tuple[str, ...] | None = None
    #: This function picks out the options that say where the store is. By default the usual names are picked,
    #: such as ``endpoint`` and ``host``.
    endpoint_in: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    #: This function is for a store whose paths can be written in several ways. Given a path and its options,
    #: it returns the path in one standard form, and then any forms that leave something out, such as an
    #: account. A prefix that matches any of these forms covers the path.
    spellings: Callable[[str, Mapping[str, Any]], Sequence[str]] | None = None


for _public in (
    AppendRequest,
    AsyncUpload,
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
    _public.__module__ = "modfs.plugin"  # Pickles then name the public module, which will not move.
