"""Makes signed URLs, which give access to one file for a limited time."""

from __future__ import annotations

from datetime import timedelta

from modfs._imports import Importing
from modfs._model.errors import unsupported
from modfs._model.ops import SignRequest
from modfs._store.store import Location

# A week is the longest that S3 and GCS allow, and that Azure allows with a token.
_WEEK = 7 * 86_400


async def signed_url(location: Location, method: str, expires: float | timedelta) -> str:
    store, path = location.store, location.path
    seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
    if (method := str(method).upper()) not in ("GET", "PUT"):
        raise ValueError(f"a signed URL is for GET or PUT, not {method!r}")
    if not isinstance(seconds, int | float) or not 1 <= seconds <= _WEEK:
        raise ValueError(f"expires takes from 1 to {_WEEK} seconds, which is a week, not {expires!r}")
    store.require("sign", path)
    store.refuse_directory_name(path)
    if method == "PUT" and (properties := store.properties):
        reason = f"an upload by a signed URL would lack the configured {', '.join(properties)}"
        raise unsupported(location.url, reason)
    request = SignRequest(method=method, expires=int(seconds))
    with Importing():  # A plugin may sign with an SDK that it has not needed so far.
        return store.expect("sign", path, await store.call("sign", path, request), str)
