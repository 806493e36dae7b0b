"""Keeps short-lived credentials fresh, for the plugins of all three clouds."""

from __future__ import annotations

import errno
import logging
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from modfs.plugin import Context

_Secret = TypeVar("_Secret")
# Credentials are renewed this long before they expire, or halfway through a shorter life.
_MARGIN_SECONDS = 300.0
# Once a renewal has begun or failed, credentials that are still valid are used for this long before the next
# try.
_PAUSE_SECONDS = 10.0
_log = logging.getLogger("modfs")
clock = time.time


class _Held(NamedTuple, Generic[_Secret]):
    secret: _Secret
    renew_at: float
    expires_at: float


class Renewing(Generic[_Secret]):
    """Holds what ``fetch`` returns: a secret, and the time at which it expires, which may be infinite.

    One caller fetches for all, on a worker. The others wait for it only if they have no valid secret to go on
    with. A forked child keeps the secret, because the login that bought it may have expired since.
    """

    def __init__(self, context: Context, fetch: Callable[[], tuple[_Secret, float]]) -> None:
        self._context, self._fetch = context, fetch
        self._held: _Held[_Secret] | None = None

    async def get(self, rejected: _Secret | None = None) -> _Secret:
        """``rejected`` is a secret that the store has refused. It is renewed if it is still held."""
        if (held := self._held) and held.secret != rejected and clock() < held.renew_at:
            return held.secret
        self._put_off_others()
        return await self._context.share_async(self, self._renew)

    def _put_off_others(self) -> None:
        if held := self._held:
            self._held = held._replace(renew_at=min(held.expires_at, clock() + _PAUSE_SECONDS))

    def _fetch_and_hold(self) -> _Secret:
        """The worker stores the secret itself, so that it is kept even if the caller has been cancelled."""
        try:
            secret, expires_at = self._fetch()
        # A missing token file or helper program must not be taken for a missing object.
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
            raise PermissionError(
                errno.EACCES, f"the store was not asked, as fetching credentials failed: {error}"
            ) from None
        margin = min(_MARGIN_SECONDS, max(0.0, expires_at - clock()) / 2)
        self._held = _Held(secret, expires_at - margin, expires_at)
        return secret

    async def _renew(self) -> _Secret:
        try:
            return await self._context.submit_async(self._fetch_and_hold, imports=True)
        except Exception as error:
            if self._held is None or clock() >= self._held.expires_at:
                raise
            _log.warning("could not renew the credentials, so the old ones stay in use: %s", error)
            self._put_off_others()
            return self._held.secret
