"""Answers "did the write land?" after a request whose reply was lost.

A commit, a copy or a rename may succeed on the server although we hear nothing. If we then repeat it, a
condition such as "only if the file is absent" fails because of our own first try. To report that as a
conflict would be wrong, and the caller might do the work twice.

So after a try whose outcome is in doubt, a conflict is not taken at face value. ``publish_once`` asks the
plugin whether the file that is there is ours, which the built-in plugins can tell by a mark in its metadata.
``publish_checked`` is the fallback for plugins that cannot tell: it reports that the outcome is unknown.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from modfs._model.errors import BusyError, ExistsAfterLostReplyError, FileChangedError, os_error
from modfs._model.ops import Context, WriteRequest

if TYPE_CHECKING:
    from modfs._store.store import Location

_Result = TypeVar("_Result")
UNKNOWN_OUTCOME_REASON = "a commit got no reply, and another writer has followed it"


def publish_once(
    context: Context, send: Callable[[], _Result], landed: Callable[[], _Result | None], request: WriteRequest
) -> _Result:
    """Retries a commit. After a try that may have succeeded, it first asks ``landed`` whether it did."""
    in_doubt = False

    def earlier_result() -> _Result | None:
        if in_doubt:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return landed()
        return None

    def attempt() -> _Result:
        nonlocal in_doubt
        if (result := earlier_result()) is not None:
            return result
        try:
            return send()
        except (FileChangedError, FileExistsError, FileNotFoundError) as error:
            # The earlier try may have been in flight still, and have landed since we last asked.
            if (result := earlier_result()) is not None:
                return result
            if in_doubt and request.if_version is not None:
                # Our write may have landed and then been replaced. If we reported a conflict, the caller
                # might make the same change twice.
                raise OSError(errno.EIO, UNKNOWN_OUTCOME_REASON) from error
            if isinstance(error, FileChangedError | FileExistsError) and request.exclusive:
                kind = ExistsAfterLostReplyError if in_doubt else FileExistsError
                raise kind(errno.EEXIST, "File exists") from None
            if isinstance(error, FileChangedError) and request.if_version is not None:
                reason = f"the file is no longer at version {request.if_version!r}"
                raise FileChangedError(errno.ESTALE, reason) from None
            raise
        except OSError as error:
            # Only a BusyError promises that the store did not act on the request.
            in_doubt = in_doubt or not isinstance(error, BusyError)
            raise

    return context.retry(attempt)


def publish_checked(
    target: Location,
    action: str,
    attempt: Callable[[], _Result],
    conflicts: tuple[type[OSError], ...],
    is_anothers: Callable[[], bool] = bool,
) -> _Result:
    """Retries a plugin's op, and reports a conflict that follows a failed try as an unknown outcome.

    ``is_anothers`` returns True if the existing file is certainly another writer's, which makes the conflict
    real. Its default, ``bool``, always returns False.
    """
    attempts = target.store.connection.attempts()
    try:
        return attempts.run(attempt)
    except conflicts as conflict:
        if not attempts.failures:
            raise
        if isinstance(conflict, FileExistsError) and is_anothers():
            raise ExistsAfterLostReplyError(*conflict.args, conflict.filename) from None
        reason = f"a {action} got no reply and its repeat met a conflict, so it may have succeeded"
        raise os_error(errno.EIO, target.url, reason) from conflict
