"""Creating, appending to, copying, moving and deleting objects."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from modfs.plugin import (
    AppendRequest,
    CopyRequest,
    DeleteRequest,
    FileChangedError,
    Info,
    Upload,
    WriteRequest,
)
from modfs.plugin.http import (
    RefusedError,
    Request,
    expecting,
    publish_once,
)
from modfs_plugins.gcs.api import Api, object_path, split_path
from modfs_plugins.gcs.objects import Objects, checked
from modfs_plugins.gcs.uploads import GcsUpload, generation_condition, resource_for, write_id

_BATCH = 100
_log = logging.getLogger("modfs")


class Changes:
    def __init__(self, api: Api, objects: Objects, part_size: int) -> None:
        self.api, self.objects, self._part_size = api, objects, part_size

    def create(self, path: str, request: WriteRequest) -> GcsUpload:
        return GcsUpload(self.api, self.objects, path, request, self._part_size)

    def append(self, path: str, request: AppendRequest) -> Upload:
        return _Append(self, path, request)

    def delete(self, path: str, request: DeleteRequest) -> None:
        url = self.api.url("/storage/v1" + object_path(path), ifGenerationMatch=request.if_version)
        self.api.send(Request("DELETE", url))

    def delete_many(self, paths: Sequence[str]) -> dict[str, OSError]:
        batches = [paths[at : at + _BATCH] for at in range(0, len(paths), _BATCH)]
        client, context = self.api.client, self.api.context
        retried = (
            functools.partial(context.retry, functools.partial(self._delete_batch, client, b))
            for b in batches
        )
        return dict(itertools.chain(*[future.result() for future in list(map(context.submit, retried))]))

    def _delete_batch(self, client: Any, paths: Sequence[str]) -> list[tuple[str, OSError]]:
        batch = client.batch(raise_exception=False)
        payer = {"userProject": self.api.user_project} if self.api.user_project else None
        for path in paths:
            batch.api_request(method="DELETE", path=object_path(path), query_params=payer)
        try:
            statuses = [response.status_code for response in batch.finish(raise_exception=False)]
        except (RefusedError, FileNotFoundError, ValueError):  # no batches here, so go one by one
            statuses = [501] * len(paths)
        failed = ((path, status) for path, status in zip(paths, statuses, strict=True) if status >= 300)
        return [
            (path, OSError(errno.ENOENT if status == 404 else errno.EIO, f"HTTP {status}"))
            for path, status in failed
        ]

    def _settle(
        self, source: str, request: CopyRequest, send: Callable[[], object], landed: Callable[[], object]
    ) -> None:
        """Runs a call with a condition on each end, and says which one failed."""
        try:
            publish_once(self.api.context, send, landed, WriteRequest())
        except FileChangedError:
            if request.exclusive and self.objects.stat(source).version == request.source.version:
                raise FileExistsError from None
            raise

    def copy(self, source: str, target: str, request: CopyRequest) -> None:
        token = None

        def rewrite() -> bool:
            nonlocal token
            while True:
                with expecting("reply to a rewrite"):
                    token = destination.rewrite(
                        origin,
                        token=token,
                        if_generation_match=0 if request.exclusive else None,
                        if_source_generation_match=int(request.source.version or 0),
                        retry=None,
                    )[0]
                if token is None:
                    return True

        def landed() -> bool | None:
            if not request.exclusive:  # repeating it does no harm
                return None
            ends = [self.objects.resource(path) for path in (source, target)]
            return len({(end.get("size"), end.get("crc32c")) for end in ends}) == 1 or None

        origin, destination = self.api.blob(source), self.api.blob(target)
        self._settle(source, request, rewrite, landed)

    def rename(self, source: str, target: str, request: CopyRequest) -> None:
        bucket, name = split_path(target)
        if split_path(source)[0] != bucket:
            raise io.UnsupportedOperation("moveTo works inside one bucket")
        url = self.api.url(
            f"/storage/v1{object_path(source)}/moveTo/o/{quote(name, safe='')}",
            ifSourceGenerationMatch=request.source.version,
            ifGenerationMatch=0 if request.exclusive else None,
        )

        def landed() -> bool | None:
            with contextlib.suppress(FileNotFoundError):
                self.objects.resource(source)
                return None
            return self.objects.stat(target).size == request.source.size or None

        try:
            self._settle(source, request, lambda: self.api.send(Request("POST", url)), landed)
        except (RefusedError, FileNotFoundError, PermissionError) as error:
            # Not every bucket or emulator has it. Copying finds the real fault, if there is one.
            raise io.UnsupportedOperation("moveTo was refused") from error


class _Append(Upload):
    """Uploads the new bytes beside the object, and has the server join the two."""

    def __init__(self, changes: Changes, path: str, request: AppendRequest) -> None:
        self._changes, self._path, self._request = changes, path, request
        self._tail_path = f"{path.rpartition('/')[0]}/.modfs-{os.urandom(8).hex()}.tmp"
        self._tail = changes.create(self._tail_path, WriteRequest())

    def write(self, data: memoryview) -> None:
        self._tail.write(data)

    def commit(self) -> Info:
        api, objects = self._changes.api, self._changes.objects
        resource, generation = resource_for(self._request), generation_condition(self._request)

        def compose() -> Info:
            joined = api.blob(self._path)
            joined.content_type, joined.metadata = resource["contentType"], resource["metadata"]
            if "contentEncoding" in resource:
                joined.content_encoding = resource["contentEncoding"]
            sources = [api.blob(self._path), api.blob(self._tail_path)]
            try:
                with expecting("reply to a compose"):
                    joined.compose(sources, if_generation_match=generation, retry=None)
            except FileNotFoundError:
                raise FileChangedError from None
            return checked(joined._properties)

        def landed() -> Info | None:
            found = objects.resource(self._path)
            return checked(found) if write_id(found) == write_id(resource) else None

        try:
            self._tail.commit()
            return publish_once(api.context, compose, landed, self._request)
        finally:
            self._delete_tail()

    def _delete_tail(self) -> None:
        try:
            self._changes.api.context.retry(lambda: self._changes.delete(self._tail_path, DeleteRequest()))
        except FileNotFoundError:
            pass
        except OSError as error:  # the append itself stands
            _log.warning("could not delete the temporary object gs://%s: %s", self._tail_path, error)

    def abort(self) -> None:
        self._tail.abort()
