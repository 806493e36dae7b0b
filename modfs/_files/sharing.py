"""Web addresses that give access to one file for a while."""

from __future__ import annotations

from datetime import timedelta

from modfs._blocks.backend import Place
from modfs._model.errors import unsupported
from modfs._model.ops import SignRequest

_WEEK = 7 * 86_400  # the most that S3 and GCS allow, and Azure with a token


def signed_url(place: Place, method: str, expires: float | timedelta) -> str:
    backend, path = place
    seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
    if (method := str(method).upper()) not in ("GET", "PUT"):
        raise ValueError(f"a signed URL is for GET or PUT, not {method!r}")
    if not isinstance(seconds, int | float) or not 1 <= seconds <= _WEEK:
        raise ValueError(f"expires takes from 1 to {_WEEK} seconds, which is a week, not {expires!r}")
    backend.driver.require("sign", path)
    backend.names.check_file_name(path, creating=True)
    if method == "PUT" and (properties := backend.connection.properties):
        reason = f"an upload by a signed URL would lack the configured {', '.join(properties)}"
        raise unsupported(place.url, reason)
    request = SignRequest(method=method, expires=int(seconds))
    return backend.driver.expect("sign", path, backend.driver.call("sign", path, request), str)
