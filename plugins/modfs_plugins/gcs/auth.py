"""Finds Google credentials and keeps their token fresh.

The search order is the options, the application default credentials file, and then the metadata server of a
Google machine. It runs when credentials are first needed. If it finds none, access is anonymous, but
credentials that are found to be broken always raise an error.
"""

from __future__ import annotations

import _thread
import contextlib
import copy
import datetime
import errno
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modfs.plugin import Context, TransientError
from modfs.plugin.http import (
    Client,
    Request,
)
from modfs_plugins._renewal import Renewing
from modfs_plugins.gcs.service import Service

_SCOPES = ("https://www.googleapis.com/auth/devstorage.full_control",)
_PROBE_SECONDS = 1.0

_has_metadata_server: dict[str, bool] = {}


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


def _metadata_host() -> str:
    names = ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP")
    return next(filter(None, map(os.environ.get, names)), "169.254.169.254")


def _default_file() -> str | None:
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return named
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = os.path.join(folder, "application_default_credentials.json")
    return path if os.path.lexists(path) else None


def _is_google_hardware() -> bool:
    with contextlib.suppress(OSError):
        return Path("/sys/class/dmi/id/product_name").read_text().startswith("Google")
    return False


class Identity:
    def __init__(
        self,
        context: Context,
        credentials: Any,
        key_file: str | os.PathLike[str] | None,
        anonymous: bool,
        service: Service,
    ) -> None:
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise ValueError(
                "the credentials option takes a google-auth Credentials; for a path use key_file"
            )
        self._given, self._key_file, self._universe = credentials, key_file, service.universe
        self._is_resolved = anonymous
        self._credentials = None
        self.name = "an anonymous caller"
        #: Google's libraries block, so they get a blocking client, and run on workers.
        self.transport = Client(context, certificate=service.certificate)
        self._direct = Client(context, use_proxy=False)  # A proxy cannot reach the metadata server.
        self._headers, self._has_been_used = Renewing(context, self._fetch_headers), False
        self.after_fork()

    def after_fork(self) -> None:
        # The lock comes from _thread, because gevent replaces threading's locks with ones that can deadlock
        # between modfs's workers.
        self._lock = _thread.RLock()

    def credentials(self) -> Any:
        """Returns the credentials, or None for an anonymous caller."""
        with self._lock:
            if not self._is_resolved:
                self._credentials, self._is_resolved = self._resolve(), True
            return self._credentials

    def project(self) -> str | None:
        """Returns the project that the credentials belong to, if they say."""
        credentials = self.credentials()
        if "compute_engine" in type(credentials).__module__:
            reply = self._send(
                f"http://{_metadata_host()}/computeMetadata/v1/project/project-id",
                headers={"Metadata-Flavor": "Google"},
            )
            return reply.data.decode() if reply.status == 200 else None
        return getattr(credentials, "project_id", None) or getattr(credentials, "quota_project_id", None)

    async def headers(self, rejected: dict[str, str] | None = None) -> dict[str, str]:
        """Returns the headers that authorise a request. ``rejected`` are those that have just got a 401."""
        return await self._headers.get(rejected)

    def _fetch_headers(self) -> tuple[dict[str, str], float]:
        headers: dict[str, str] = {}
        if (credentials := self.credentials()) is None:
            return headers, math.inf
        # Credentials that were given may come with a token, and with no means to get another.
        if self._has_been_used or not credentials.valid:
            self._refresh(credentials)
        self._has_been_used = True
        credentials.apply(headers)
        expiry = credentials.expiry
        return headers, expiry.replace(tzinfo=datetime.UTC).timestamp() if expiry else math.inf

    def _resolve(self) -> Any:
        if self._given is not None:
            import google.auth.credentials

            if isinstance(self._given, google.auth.credentials.AnonymousCredentials):
                return None
            self.name = getattr(self._given, "service_account_email", None) or "the credentials given"
            # We use a copy, so that no fetched token ends up in the options, which get pickled.
            credentials = copy.copy(self._given)
            if handler := getattr(
                self._given, "refresh_handler", None
            ):  # google-auth leaves it out of a copy.
                credentials.refresh_handler = handler
            return self._checked_and_scoped(credentials)
        if path := self._key_file or _default_file():
            return self._checked_and_scoped(self._from_file(os.path.expanduser(path)))
        if self._is_on_google_cloud():
            from google.auth import compute_engine

            self.name = "this machine's service account"
            return compute_engine.Credentials()
        self.name = "an anonymous caller, as no credentials were found; set GOOGLE_APPLICATION_CREDENTIALS"
        return None

    def _checked_and_scoped(self, credentials: Any) -> Any:
        """Checks the credentials' universe domain, and adds our scopes only if they need some.

        A gcloud login already has scopes, and Google refuses to refresh it with any others.
        """
        from google.auth.credentials import with_scopes_if_required

        # Reading universe_domain from Compute Engine credentials would send a request, so it is skipped.
        universe = (
            getattr(credentials, "universe_domain", self._universe)
            if "compute_engine" not in type(credentials).__module__
            else self._universe
        )
        if self._universe not in (None, universe):
            reason = (
                f"the credentials are for {universe}, not {self._universe}; set GOOGLE_CLOUD_UNIVERSE_DOMAIN"
            )
            raise PermissionError(errno.EACCES, reason)
        return with_scopes_if_required(credentials, _SCOPES)

    def _from_file(self, path: str) -> Any:
        import warnings

        import google.auth

        try:
            with warnings.catch_warnings():
                # google-auth warns against loading untrusted files, but this file is the user's own.
                warnings.simplefilter("ignore", DeprecationWarning)
                credentials = google.auth.load_credentials_from_file(path, request=self._send)[0]
        except Exception as error:
            if isinstance(error, TransientError | ConnectionError | TimeoutError):
                raise
            # The error's own text may quote the file.
            fault = "is not a valid key file" if os.path.exists(path) else "does not exist"
            raise PermissionError(errno.EACCES, f"the credentials file {path} {fault}") from None
        self.name = getattr(credentials, "service_account_email", None) or f"the user in {path}"
        return credentials

    def _is_on_google_cloud(self) -> bool:
        if os.environ.get("NO_GCE_CHECK", "").lower() == "true":
            return False
        host = _metadata_host()
        if host not in _has_metadata_server:
            found = False
            with contextlib.suppress(OSError):
                probe = Request(
                    "GET", f"http://{host}/", {"Metadata-Flavor": "Google"}, timeout=_PROBE_SECONDS
                )
                reply = self._direct.exchange(probe)
                found = reply.headers.get("metadata-flavor") == "Google" or reply.status in (429, 503)
            # On Google's hardware the metadata server is assumed to exist even if the probe failed, because
            # it may be too busy to answer.
            _has_metadata_server[host] = found or _is_google_hardware()
        return _has_metadata_server[host]

    def _send(
        self,
        url: str,
        method: str = "GET",
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        **_: Any,
    ) -> _Reply:
        """Serves as google-auth's transport. It raises if the server is busy, so that the core retries."""
        headers = dict(headers or {})
        transport = (
            self._direct if any(name.lower() == "metadata-flavor" for name in headers) else self.transport
        )
        response = transport.exchange(
            Request(method, url, headers, body.encode() if isinstance(body, str) else body or b"")
        )
        if response.status >= 400 and isinstance(error := response.error("fetching a token"), TransientError):
            raise error
        return _Reply(response.status, response.headers, response.body)

    def _refresh(self, credentials: Any) -> None:
        from google.auth.exceptions import GoogleAuthError

        try:
            credentials.refresh(self._send)
        except GoogleAuthError as error:
            reason = (
                f"cannot get a token for {self.name}: {str(error.args[0] if error.args else error)[:200]}"
            )
            if getattr(error, "retryable", False):
                raise TransientError(errno.EIO, reason) from None
            raise PermissionError(
                errno.EACCES, f"{reason}. For public data, set the option anonymous"
            ) from None
