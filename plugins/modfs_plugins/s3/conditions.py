"""Finds out which conditions of a write an S3-compatible store enforces.

Many stores accept If-Match and If-None-Match and then overwrite anyway, on every write or only when a
multipart upload is completed. No reply shows that until it is too late. So before the first write that relies
on a condition, the condition is tried on an empty temporary object beside the target. The answer holds for
the connection.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import io
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from modfs.plugin import FileChangedError
from modfs.plugin.http import RefusedError, Request, Response
from modfs_plugins._objects import checksum_header, completion_xml, element, etag_of, temporary_beside
from modfs_plugins.s3.api import Api, target

_FAILING = {"If-None-Match": "*", "If-Match": f'"{"0" * 32}"'}
# A bucket with Object Lock takes no upload that lacks a checksum.
_EMPTY = {"Content-MD5": checksum_header("md5", b"")}
_Write = Callable[[str, Mapping[str, str]], Awaitable[None]]
_log = logging.getLogger("modfs")


class Conditions:
    """Each method takes the path that is to be written, and the name of the header with the condition."""

    def __init__(self, api: Api, is_trusted: bool) -> None:
        self._api, self._is_trusted = api, is_trusted
        self._answers = dict[tuple[str, str], bool]()
        #: This is set if a PUT with If-Match creates a missing object, as on MinIO.
        self.revives_objects = False

    async def require_on_put(self, path: str, header: str) -> None:
        if not await self._holds(self._put, path, header):
            reason = f"this store has no conditional writes: it refuses or ignores {header}"
            raise io.UnsupportedOperation(errno.ENOTSUP, reason)

    async def holds_on_completion(self, path: str, header: str) -> bool:
        return await self._holds(self._complete, path, header)

    async def _holds(self, write: _Write, path: str, header: str) -> bool:
        key = (write.__name__, header)
        if not self._is_trusted and key not in self._answers:
            # Only writes to one folder share a trial, because it may fail for a reason that lies there.
            self._answers[key] = await self._api.context.share_async(
                (key, path.rpartition("/")[0]), functools.partial(self._try, write, path, header)
            )
        return self._is_trusted or self._answers[key]

    async def _try(self, write: _Write, path: str, header: str) -> bool:
        condition = {header: _FAILING[header]}
        async with self._trial_object(path) as probe:
            try:
                if header == "If-Match" and write == self._put:
                    with contextlib.suppress(FileChangedError, FileNotFoundError):
                        await self._put(probe, condition)
                        self.revives_objects = True
                await self._put(probe, {})
                # A second try follows a success, because someone may have deleted the object before the
                # first.
                for _ in range(2):
                    await write(probe, condition)
            except FileChangedError:
                return True
            except io.UnsupportedOperation:
                pass
        return False

    @contextlib.asynccontextmanager
    async def _trial_object(self, path: str) -> AsyncIterator[str]:
        probe = temporary_beside(path)
        try:
            yield probe
        except PermissionError as error:
            advice = "a condition is first tried on a temporary object, unless trust_conditions is set"
            raise PermissionError(errno.EACCES, f"{error.strerror}; {advice}") from None
        finally:
            try:
                await self._send(Request("DELETE", target(probe)))
            except FileNotFoundError:
                pass
            except OSError as error:
                _log.warning("could not delete the temporary object s3://%s: %s", probe, error)

    async def _send(self, request: Request) -> Response:
        return await self._api.context.retry_async(lambda: self._api.send(request))

    async def _put(self, path: str, condition: Mapping[str, str]) -> None:
        await self._send(Request("PUT", target(path), {**_EMPTY, **condition}))

    async def _complete(self, path: str, condition: Mapping[str, str]) -> None:
        begun = await self._send(Request("POST", target(path, {"uploads": ""})))
        session = {"uploadId": begun.xml().findtext("UploadId")}
        try:
            part = await self._send(Request("PUT", target(path, {**session, "partNumber": 1}), _EMPTY))
            headers = {**condition, "Content-Type": "application/xml"}
            body = completion_xml([element("ETag", etag_of(part))])
            request = Request("POST", target(path, session), headers, body)
            await self._api.document(request, await self._send(request))
        except (OSError, asyncio.CancelledError):
            with contextlib.suppress(FileNotFoundError, PermissionError, RefusedError):
                await self._send(Request("DELETE", target(path, session)))
            raise
