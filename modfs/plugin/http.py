"""The HTTP client and its helpers, for a plugin whose store speaks HTTP."""

from modfs._model.checksums import Checksum
from modfs._model.errors import BusyError, RefusedError, malformed
from modfs._runtime.http import AsyncClient, Client
from modfs._runtime.replies import Request, Response, expecting
from modfs._runtime.routes import split_url
from modfs._store.commits import AsyncCommit, Commit, publish_once, publish_once_async
from modfs._store.parts import AsyncPartUpload, PartUpload

__all__ = [
    "AsyncClient", "AsyncCommit", "AsyncPartUpload", "BusyError", "Checksum", "Client", "Commit",
    "PartUpload", "RefusedError", "Request", "Response", "expecting", "malformed", "publish_once",
    "publish_once_async", "split_url",
]  # fmt: skip
