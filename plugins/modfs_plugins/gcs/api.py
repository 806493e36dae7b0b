"""Sends authorised requests to GCS. Every call passes through here, including those of Google's client."""

from __future__ import annotations

import dataclasses
import errno
import json
import re
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlencode

from modfs.plugin import Context, SignRequest
from modfs.plugin.http import (
    AsyncClient,
    BusyError,
    Request,
    Response,
    expecting,
    split_url,
)
from modfs_plugins._objects import (
    is_url_safe,
)
from modfs_plugins.gcs.auth import Identity
from modfs_plugins.gcs.service import Service

_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,221}")


def split_path(path: str) -> tuple[str, str]:
    bucket, _, name = path.partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise ValueError(f"malformed URL 'gs://{path}': {bucket!r} is not a bucket name")
    if "\r" in name or "\n" in name or name in (".", "..") or len(name.encode()) > 1024:
        raise ValueError(f"GCS forbids the name {name!r}: at most 1024 bytes, no line break, not '.' or '..'")
    return bucket, name


def object_path(path: str) -> str:
    bucket, name = split_path(path)
    return f"/b/{bucket}/o/{name.replace('/', '%2F') if is_url_safe(name) else quote(name, safe='')}"


def document(response: Response) -> dict[str, Any]:
    with expecting("JSON document"):
        return {**response.json()}


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        text = body.decode(errors="replace")
        if match := re.search(r"<Message>(.*?)</Message>", text):
            return match[1]
        return "" if "<" in text else text


class Api(AsyncClient):
    def __init__(
        self, context: Context, service: Service, identity: Identity, user_project: str | None
    ) -> None:
        super().__init__(context, certificate=service.certificate)
        endpoint = service.endpoint
        is_google = endpoint.partition("/")[0].partition(":")[0].endswith(".googleapis.com")
        if "://" not in endpoint:
            # An emulator is often named without a scheme, and speaks plain HTTP.
            endpoint = ("https://" if is_google else "http://") + endpoint
        self.endpoint = endpoint.rstrip("/")
        self._origin, self._home = split_url(self.endpoint)[0], self.endpoint + "/"
        #: A bucket's name means the same at all of Google's endpoints, so they share one identity.
        self.identity = "google" if self._origin.host.endswith(".googleapis.com") else self._origin.address
        self._identity, self.user_project = identity, user_project

    def url(self, path: str, **query: object) -> str:
        given = {name: value for name, value in query.items() if value is not None}
        return f"{self.endpoint}{path}?{urlencode(given, quote_via=quote)}" if given else self.endpoint + path

    async def exchange(self, request: Request) -> Response:
        url = request.url
        if self.user_project and "userProject=" not in url:
            url += f"{'&' if '?' in url else '?'}userProject={quote(self.user_project, safe='')}"
            request = dataclasses.replace(request, url=url)
        # The token goes only to the endpoint's own origin. An upload session's URL comes from the server and
        # may point elsewhere, but it needs no token.
        same_origin = url.startswith(self._home) or split_url(url)[0] == self._origin
        if not (auth_headers := await self._identity.headers() if same_origin else {}):
            return await super().exchange(request)
        response = await super().exchange(request.to(url, {**request.headers, **auth_headers}))
        if response.status == 401:
            auth_headers = await self._identity.headers(rejected=auth_headers)
            response = await super().exchange(request.to(url, {**request.headers, **auth_headers}))
        if response.status >= 300 and (token := auth_headers.get("authorization", "").partition(" ")[2]):
            # An error reply may echo the token, which must not end up in an error message.
            response.body = response.body.replace(token.encode(), b"***")
        return response

    def sign(self, path: str, request: SignRequest) -> str:
        from google.auth.credentials import AnonymousCredentials, Signing
        from google.auth.exceptions import GoogleAuthError
        from google.cloud import storage

        if not isinstance(credentials := self._identity.credentials(), Signing):
            remedy = "use a service account's key file, or credentials that impersonate one"
            raise PermissionError(errno.EACCES, f"cannot sign as {self._identity.name}; {remedy}")
        bucket, name = split_path(path)
        blob = storage.Client(project=None, credentials=AnonymousCredentials()).bucket(bucket).blob(name)
        try:
            return str(
                blob.generate_signed_url(
                    timedelta(seconds=request.expires), self.endpoint, request.method, version="v4",
                    credentials=credentials,
                    query_parameters={"userProject": self.user_project} if self.user_project else None,
                )
            )  # fmt: skip
        except GoogleAuthError as error:
            remedy = "to impersonate, the caller needs the role Service Account Token Creator"
            raise PermissionError(errno.EACCES, f"cannot sign as {self._identity.name}; {remedy}") from error

    def error(self, request: Request, response: Response) -> OSError:
        detail = _message(response.body)
        if (
            response.status == 400
            and request.body
            and re.search(r"(?i)crc32c|checksum|BadDigest", detail)
            and "upload_id=" not in request.url
        ):
            return BusyError(errno.EBADMSG, f"the upload was damaged on its way: {detail}")
        if response.status == 404 and re.search(r"bucket does not exist|NoSuchBucket", detail):
            return FileNotFoundError(errno.ENOENT, "No such bucket")
        if response.status in (401, 403):
            detail = f"{detail} Asked as {self._identity.name}"
        if response.status == 400 and "requester pays" in detail.lower():
            return PermissionError(errno.EACCES, "the bucket is requester-pays; set the user_project option")
        return response.error(detail)
