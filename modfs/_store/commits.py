"""Decides what happens after a change whose outcome is unknown.

A commit, a copy, a rename or a delete may succeed on the server although we get no reply, or get a 5xx from a
gateway. ``settle`` holds the one rule for all of them:

1. Before the request is sent again, we look whether it has landed. If it has, it is not repeated.
2. The repeat carries the same condition as the first try, so it cannot harm what another writer has put there
   since.
3. If that condition then fails, our own first try may be the cause. To report a conflict would make the
   caller do the work twice, so we report that the outcome is unknown.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from modfs._model.errors import BusyError, ExistsAfterLostReplyError, FileChangedError, UnknownOutcomeError
from modfs._model.info import Info
from modfs._model.ops import Context, WriteRequest
from modfs._runtime import tasks

_Result = TypeVar("_Result")
CONFLICTS = (FileChangedError, FileExistsError, FileNotFoundError)


async def settle(
    context: Context,
    send: Callable[[], Awaitable[_Result]],
    conflicts: tuple[type[OSError], ...],
    landed: Callable[[], Awaitable[_Result | None]] | None = None,
) -> _Result:
    """Retries a change. ``landed`` returns its result if an earlier try has made it, and otherwise None.

    Raises UnknownOutcomeError, from the conflict, if one of ``conflicts`` follows a try that may have landed.
    """
    in_doubt = False

    async def earlier_result() -> _Result | None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return await landed() if landed else None
        return None

    async def attempt() -> _Result:
        nonlocal in_doubt
        if in_doubt and (result := await earlier_result()) is not None:
            return result
        try:
            return await send()
        except CONFLICTS as conflict:
            # The earlier try may have been in flight still, and have landed since we last asked.
            if in_doubt and (result := await earlier_result()) is not None:
                return result
            if in_doubt and isinstance(conflict, conflicts):
                raise UnknownOutcomeError(errno.EIO, UnknownOutcomeError.REASON) from conflict
            raise
        except OSError as error:
            # Only a BusyError promises that the store did not act on the request.
            in_doubt = in_doubt or not isinstance(error, BusyError)
            raise

    return await context.retry_async(attempt)


async def publish_once_async(
    context: Context,
    send: Callable[[], Awaitable[_Result]],
    landed: Callable[[], Awaitable[_Result | None]],
    request: WriteRequest,
) -> _Result:
    """Is ``publish_once`` for an async op."""
    is_conditional = request.exclusive or request.if_version is not None
    try:
        return await settle(context, send, CONFLICTS if is_conditional else (), landed)
    except UnknownOutcomeError as error:
        # The file that is there is not ours, so mode x has failed, whatever became of its first try.
        if request.exclusive and not isinstance(error.__cause__, FileNotFoundError):
            raise ExistsAfterLostReplyError(errno.EEXIST, "File exists") from None
        raise
    except (FileChangedError, FileExistsError) as error:
        if request.exclusive:
            raise FileExistsError(errno.EEXIST, "File exists") from None
        if isinstance(error, FileChangedError) and request.if_version is not None:
            reason = f"the file is no longer at version {request.if_version!r}"
            raise FileChangedError(errno.ESTALE, reason) from None
        raise


def _awaitable(function: Callable[[], _Result]) -> Callable[[], Awaitable[_Result]]:
    return functools.partial(tasks.as_coroutine, function)


def publish_once(
    context: Context, send: Callable[[], _Result], landed: Callable[[], _Result | None], request: WriteRequest
) -> _Result:
    """Retries a commit. After a try that may have succeeded, it first asks ``landed`` whether it did."""
    return tasks.wait(publish_once_async(context, _awaitable(send), _awaitable(landed), request))


class AsyncCommit:
    """Is ``Commit`` for an async op."""

    __module__ = "modfs.plugin.http"

    def __init__(
        self, context: Context, request: WriteRequest, stat: Callable[[], Awaitable[Info]], *,
        marks_all: bool = False,
    ) -> None:  # fmt: skip
        self._context, self._request, self._stat = context, request, stat
        is_marked = marks_all or request.exclusive or request.if_version is not None
        self.write_id = os.urandom(12).hex() if is_marked else None

    def metadata(self, key: str) -> dict[str, str]:
        """Returns the request's metadata, with the write id under ``key`` if there is one."""
        return {**(self._request.metadata or {}), **({key: self.write_id} if self.write_id else {})}

    async def publish(
        self,
        send: Callable[[], Awaitable[Info]],
        has_my_bytes: Callable[[Info], bool | Awaitable[bool]] | None = None,
    ) -> Info:
        is_over = False

        async def attempt() -> Info:
            nonlocal is_over
            try:
                return await send()
            except FileNotFoundError:
                is_over = True
                raise

        async def landed() -> Info | None:
            if self.write_id:
                return found if (found := await self._stat()).write_id == self.write_id else None
            if is_over and has_my_bytes:
                answer = has_my_bytes(found := await self._stat())
                return found if (await answer if isinstance(answer, Awaitable) else answer) else None
            return None

        if has_my_bytes and not self.write_id:
            return await settle(self._context, attempt, (FileNotFoundError,), landed)
        return await publish_once_async(self._context, attempt, landed, self._request)


class Commit:
    """Publishes one write or copy, and recognises the result if the reply is lost.

    The plugin stores ``write_id`` with the file, and ``stat`` gives it back as ``Info.write_id``. A checksum
    could not take its place, because two racing writers may well write the same bytes. Other clients see the
    id, so a write with no condition gets one only with ``marks_all``.
    """

    __module__ = "modfs.plugin.http"

    def __init__(
        self, context: Context, request: WriteRequest, stat: Callable[[], Info], *, marks_all: bool = False
    ) -> None:
        self._commit = AsyncCommit(context, request, _awaitable(stat), marks_all=marks_all)
        self.write_id = self._commit.write_id

    def metadata(self, key: str) -> dict[str, str]:
        """Returns the request's metadata, with the write id under ``key`` if there is one."""
        return self._commit.metadata(key)

    def publish(self, send: Callable[[], Info], has_my_bytes: Callable[[Info], bool] | None = None) -> Info:
        """Calls ``send`` as ``publish_once`` does.

        ``has_my_bytes`` is for an upload in parts that has no write id. An older file may have the same bytes
        and other attributes, so it is asked only once ``send`` has raised FileNotFoundError, which shows that
        the upload is over.
        """
        return tasks.wait(self._commit.publish(_awaitable(send), has_my_bytes))
