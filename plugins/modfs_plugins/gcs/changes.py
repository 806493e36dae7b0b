"""Creating, appending to, copying, moving and deleting objects."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import io
import json
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from modfs.plugin import (
    AppendRequest,
    AsyncUpload,
    CopyRequest,
    DeleteRequest,
    FileChangedError,
    Info,
    WriteRequest,
)
from modfs.plugin.http import (
    AsyncCommit,
    RefusedError,
    Request,
    Response,
    expecting,
    publish_once_async,
)
from modfs_plugins._objects import SLOW_CALL_SECONDS, temporary_beside
from modfs_plugins.gcs.api import Api, document, object_path, split_path
from modfs_plugins.gcs.auth import Identity
from modfs_plugins.gcs.objects import Objects, checked
from modfs_plugins.gcs.uploads import (
    JSON,
    GcsUpload,
    generation_condition,
    parameters,
    resource_for,
)

_BATCH = 100
_log = logging.getLogger("modfs")


class Changes:
    def __init__(
        self, api: Api, identity: Identity, objects: Objects, part_size: int, drop_unreadable: bool
    ) -> None:
        self._identity, self._drop_unreadable = identity, drop_unreadable
        self.api, self.objects, self.part_size = api, objects, part_size
        self._is_hierarchical: dict[str, bool] = {}

    async def create(self, path: str, request: WriteRequest) -> GcsUpload:
        """Starts an upload. For an AppendRequest, the core itself writes the old bytes again."""
        acl = await self.acl(path, request.properties) if isinstance(request, AppendRequest) else None
        return GcsUpload(self.api, self.objects, path, request, self.part_size, acl)

    async def acl(self, path: str, properties: Mapping[str, str] | None) -> dict[str, Any]:
        """Returns the ACL of the object at ``path``, as a field for a new object's resource.

        The result is empty if ``properties`` sets an ACL of its own.
        """
        if "acl" in (properties or {}):
            return {}
        try:
            reply = await self.api.send(Request("GET", self.api.url(f"/storage/v1{object_path(path)}/acl")))
        except (RefusedError, FileNotFoundError):  # A bucket with uniform access has no ACLs.
            return {}
        except PermissionError:
            if self._drop_unreadable or await self._has_uniform_access(split_path(path)[0]):
                return {}
            advice = (
                "allow storage.objects.getIamPolicy, or set the option drop_unreadable if objects have none"
            )
            reason = f"the object's ACL cannot be read, and would be lost; {advice}"
            raise PermissionError(errno.EACCES, reason) from None
        with expecting("ACL"):
            entries = [{"entity": e["entity"], "role": e["role"]} for e in document(reply).get("items", ())]
        return {"acl": entries} if entries else {}

    async def _about_bucket(self, bucket: str) -> dict[str, Any]:
        """Returns the bucket's resource, or nothing if the caller may not read it."""
        with contextlib.suppress(PermissionError):
            return document(await self.api.send(Request("GET", self.api.url(f"/storage/v1/b/{bucket}"))))
        return {}

    async def _has_uniform_access(self, bucket: str) -> bool:
        with contextlib.suppress(KeyError):
            return bool(
                (await self._about_bucket(bucket))["iamConfiguration"]["uniformBucketLevelAccess"]["enabled"]
            )
        return False

    async def append(self, path: str, request: AppendRequest) -> AsyncUpload:
        if request.base and not await self._can_match_class(
            path, request.base.properties.get("storage_class")
        ):
            raise io.UnsupportedOperation("the new bytes cannot get the object's storage class")
        return _Append(self, path, request, await self.acl(path, request.properties))

    async def _can_match_class(self, path: str, storage_class: str | None) -> bool:
        """Says whether a new object is known to get the class that it asks for, which compose depends on.

        Under Autoclass every new object is Standard.
        """
        if storage_class in (None, "STANDARD"):
            return True
        about = await self._about_bucket(split_path(path)[0])
        return bool(about) and not about.get("autoclass", {}).get("enabled")

    async def delete(self, path: str, request: DeleteRequest) -> None:
        url = self.api.url("/storage/v1" + object_path(path), ifGenerationMatch=request.if_version)
        try:
            await self.api.send(Request("DELETE", url))
        except FileNotFoundError:
            if not (path.endswith("/") and await self._delete_folders(path)):
                raise
        else:
            if path.endswith("/"):
                await self._delete_folders(path)

    async def _delete_folders(self, directory: str) -> bool:
        """Deletes the empty folders at and under a directory, and returns whether it found any folders.

        In a hierarchical bucket, folders outlive their objects. GCS refuses to delete a folder that still
        holds something, so it is safe to try them all, children first.
        """
        bucket, prefix = split_path(directory)
        base = f"/storage/v1/b/{bucket}"
        names: list[str] = []
        token = None
        if bucket not in self._is_hierarchical:
            try:
                layout = document(
                    await self.api.send(Request("GET", self.api.url(f"{base}/storageLayout", prefix=prefix)))
                )
            except (RefusedError, FileNotFoundError, PermissionError):
                layout = {}
            self._is_hierarchical[bucket] = bool((layout.get("hierarchicalNamespace") or {}).get("enabled"))
        while self._is_hierarchical[bucket]:
            page = document(
                await self.api.send(
                    Request("GET", self.api.url(f"{base}/folders", prefix=prefix, pageToken=token))
                )
            )
            with expecting("list of folders"):
                names += [item["name"] for item in page.get("items", ()) if item["name"].startswith(prefix)]
            if not (token := page.get("nextPageToken")):
                break
        for name in sorted(names, reverse=True):
            await self.api.send(
                Request("DELETE", self.api.url(f"{base}/folders/{quote(name, safe='')}")), accept=(404, 409)
            )
        return bool(names)

    async def delete_many(self, paths: Sequence[str]) -> dict[str, OSError]:
        authorization = await self._identity.headers()

        def load() -> Callable[..., list[int]]:
            from modfs_plugins.gcs import batch  # This import is deferred because it is slow.

            return batch.delete

        # The import is a task of its own, because tasks that import may have to run in turn.
        submit = self.api.context.submit_async
        delete = await submit(load, imports=True)

        def delete_batch(at: int) -> list[int]:
            return delete(self.api, self._identity.transport, authorization, paths[at : at + _BATCH])

        calls = [submit(functools.partial(delete_batch, at)) for at in range(0, len(paths), _BATCH)]
        # Each batch is waited for even if another has failed, so that none is in flight during a retry.
        outcomes, statuses = await asyncio.gather(*calls, return_exceptions=True), list[int]()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            statuses += outcome
        return {
            path: Response(status, {}, b"").error()
            for path, status in zip(paths, statuses, strict=True)
            if status >= 300
        }

    @contextlib.asynccontextmanager
    async def _blaming_the_right_end(self, source: str, request: CopyRequest) -> AsyncIterator[None]:
        """Tells which condition of a copy or a move has failed, as GCS gives the same error for both."""
        try:
            yield
        except (FileChangedError, FileExistsError):
            # A copy of an old version has no condition on its source.
            if request.exclusive and (
                request.version_id or (await self.objects.stat(source)).version == request.source.version
            ):
                raise FileExistsError from None
            raise FileChangedError from None

    async def copy(self, source: str, target: str, request: CopyRequest) -> Info:
        info, properties = request.source, request.properties or {}
        token = None
        acl = await self.acl(source, properties) if request.is_move else {}
        # A rewrite with no body keeps the source's fields, except its storage class and KMS key. A rewrite
        # with a body keeps none of them, so the body repeats them all.
        same = WriteRequest(
            content_type=info.content_type, content_encoding=info.content_encoding,
            metadata=info.metadata, properties=properties, exclusive=request.exclusive,
        )  # fmt: skip
        commit = AsyncCommit(self.api.context, same, lambda: self.objects.stat(target))
        resource = resource_for(same, commit) | acl
        body = json.dumps(resource).encode()
        query = {
            "sourceGeneration" if request.version_id else "ifSourceGenerationMatch": info.version,
            "ifGenerationMatch": 0 if request.exclusive else None,
            **parameters(properties, ("destinationKmsKeyName", "destinationPredefinedAcl")),
        }

        async def rewrite() -> Info:
            nonlocal token
            while True:
                url = self.api.url(
                    f"/storage/v1{object_path(source)}/rewriteTo{object_path(target)}",
                    **query,
                    rewriteToken=token,
                )
                reply = document(await self.api.send(Request("POST", url, JSON, body, SLOW_CALL_SECONDS)))
                with expecting("reply to a rewrite"):
                    if reply["done"]:
                        return checked(reply["resource"])
                    token = reply["rewriteToken"]

        async with self._blaming_the_right_end(source, request):
            return await commit.publish(rewrite)

    async def rename(self, source: str, target: str, request: CopyRequest) -> None:
        bucket, name = split_path(target)
        if split_path(source)[0] != bucket:
            raise io.UnsupportedOperation("moveTo works inside one bucket")
        url = self.api.url(
            f"/storage/v1{object_path(source)}/moveTo/o/{quote(name, safe='')}",
            ifSourceGenerationMatch=request.source.version,
            ifGenerationMatch=0 if request.exclusive else None,
        )

        async def landed() -> Info | None:
            """A move takes no write id. It has landed if the source is gone and the target has its bytes."""
            with contextlib.suppress(FileNotFoundError):
                if (await self.objects.stat(source)).version == request.source.version:
                    return None
            found, moved = await self.objects.stat(target), request.source
            has_its_bytes = moved.checksums and (found.size, found.checksums) == (moved.size, moved.checksums)
            return found if has_its_bytes else None

        async def move() -> Info:
            return checked(document(await self.api.send(Request("POST", url))))

        try:
            async with self._blaming_the_right_end(source, request):
                await publish_once_async(
                    self.api.context, move, landed, WriteRequest(if_version=request.source.version)
                )
        except (RefusedError, FileNotFoundError, PermissionError) as error:
            # Not every bucket or emulator supports moveTo. The core then copies instead, which reports the
            # real error if there is one.
            raise io.UnsupportedOperation("moveTo was refused") from error


class _Append(AsyncUpload):
    """Uploads the new bytes as a temporary object in the same folder, and has the server compose the two."""

    def __init__(self, changes: Changes, path: str, request: AppendRequest, acl: dict[str, Any]) -> None:
        self._changes, self._path, self._request = changes, path, request
        self._tail_path = temporary_beside(path)
        # Compose needs its sources to share a storage class, and the new bytes need the same encryption as
        # the old.
        kept = {**(request.properties or {}), **(request.base.properties if request.base else {})}
        alike: dict[str, str] = {name: kept[name] for name in ("storage_class", "kms_key") if name in kept}
        self._acl = acl
        self._tail = GcsUpload(
            changes.api, changes.objects, self._tail_path, WriteRequest(properties=alike), changes.part_size
        )

    async def write(self, data: memoryview) -> None:
        await self._tail.write(data)

    async def commit(self) -> Info:
        api, objects = self._changes.api, self._changes.objects
        commit = AsyncCommit(api.context, self._request, lambda: objects.stat(self._path))
        resource = resource_for(self._request, commit) | self._acl
        generation = generation_condition(self._request)

        async def compose() -> Info:
            sources = [{"name": split_path(path)[1]} for path in (self._path, self._tail_path)]
            query = parameters(self._request.properties, ("kmsKeyName", "destinationPredefinedAcl"))
            url = api.url(
                f"/storage/v1{object_path(self._path)}/compose", ifGenerationMatch=generation, **query
            )
            body = json.dumps({"sourceObjects": sources, "destination": resource}).encode()
            try:
                return checked(document(await api.send(Request("POST", url, JSON, body, SLOW_CALL_SECONDS))))
            except FileNotFoundError:
                raise FileChangedError from None

        try:
            await self._tail.commit()
            return await commit.publish(compose)
        finally:
            await self._delete_tail()

    async def _delete_tail(self) -> None:
        try:
            await self._changes.api.context.retry_async(
                lambda: self._changes.delete(self._tail_path, DeleteRequest())
            )
        except FileNotFoundError:
            pass
        except OSError as error:  # A failed cleanup must not change the outcome of the append.
            _log.warning("could not delete the temporary object gs://%s: %s", self._tail_path, error)

    async def abort(self) -> None:
        await self._tail.abort()
