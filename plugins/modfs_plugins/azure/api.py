"""Sends authorised requests to the Blob service, and translates its errors."""

from __future__ import annotations

import contextlib
import errno
from email.utils import formatdate
from urllib.parse import quote, urlencode

from modfs.plugin import Context, FileChangedError
from modfs.plugin.http import AsyncClient, BusyError, Request, Response
from modfs_plugins.azure.account import Account, Accounts, Blob

_VERSION = "2021-12-02"
_DENIED_IF_ANONYMOUS = ("ResourceNotFound", "PublicAccessNotPermitted")


class BlockIdError(OSError):
    """The blob has uncommitted blocks whose ids are of another length."""


class NameRefusedError(OSError):
    """The service refused a blob's name, as a hierarchical account does if the name ends in a slash."""


class Api(AsyncClient):
    def __init__(self, context: Context, accounts: Accounts) -> None:
        super().__init__(context)
        self.find = accounts.find
        self._accounts: dict[str, Account] = {}

    def url(self, blob: Blob, **query: object) -> str:
        """Returns the blob's URL, and records its account so that ``exchange`` can authorise the request."""
        self._accounts[blob.account.url + "/"] = blob.account
        self._accounts[f"{blob.account.lake_url}/"] = blob.account
        given = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
        path = quote(f"{blob.container}/{blob.name}" if blob.name else blob.container)
        return f"{blob.account.url}/{path}?{given}" if given else f"{blob.account.url}/{path}"

    def _account(self, request: Request) -> Account:
        return next(account for url, account in self._accounts.items() if request.url.startswith(url))

    async def exchange(self, request: Request) -> Response:
        # Azure would answer a suffix range with the whole blob, so the request is never sent, and gets a
        # made-up 400.
        if request.headers.get("Range", "").startswith("bytes=-"):
            return Response(400, {}, b"")
        account = self._account(request)
        response, authorization = await self._send_as(account, request)
        challenge = response.headers.get("www-authenticate", "")
        if (
            response.status == 401
            and account.tokens
            and await account.tokens.follow(challenge, authorization)
        ):
            return (await self._send_as(account, request))[0]
        return response

    async def _send_as(self, account: Account, request: Request) -> tuple[Response, str]:
        headers = {"x-ms-version": _VERSION, **request.headers, "x-ms-date": formatdate(usegmt=True)}
        if authorization := await account.authorization(
            request.method, request.url, headers, len(request.body)
        ):
            headers["Authorization"] = authorization
        signed = request.to(account.with_sas(request.url), headers)
        return await super().exchange(signed), authorization or ""

    def error(self, request: Request, response: Response) -> OSError:
        code, message, account = response.headers.get("x-ms-error-code", ""), "", self._account(request)
        # Only Message is reported, because the other fields may quote a signature.
        with contextlib.suppress(OSError):
            message = response.xml().findtext("Message", "").partition("\n")[0]
        detail = ": ".join(filter(None, (code, message)))
        if code == "ContainerNotFound":
            return FileNotFoundError(errno.ENOENT, "No such container")
        if code == "DirectoryIsNotEmpty":
            return OSError(errno.ENOTEMPTY, "Directory not empty")
        if code == "PathConflict":
            return OSError(errno.EINVAL, "in this account, a file and a directory cannot have the same name")
        # The service could not read the source of the copy.
        if code == "CannotVerifyCopySource" and response.status != 412:
            return response.error(detail, 400)
        if code in ("BlobAlreadyExists", "PathAlreadyExists", "ContainerAlreadyExists"):
            return FileExistsError(errno.EEXIST, "File exists")
        if code == "InvalidBlobOrBlock":
            return BlockIdError(errno.EIO, detail)
        if code == "InvalidUri":
            return NameRefusedError(errno.EINVAL, detail)
        if code == "InvalidBlockList":
            return FileChangedError(
                errno.ESTALE, "another writer's commit has discarded this upload's blocks"
            )
        if code == "InvalidBlobType":
            return response.error(f"{detail} Delete an append or page blob before writing in its place")
        if code == "Md5Mismatch":
            return BusyError(errno.EBADMSG, "the upload was damaged on its way")
        # Azure tells an anonymous caller that a private container is "not found".
        is_anonymous = not (account.key or account.sas or account.tokens)
        if response.status in (401, 403) or (is_anonymous and code in _DENIED_IF_ANONYMOUS):
            return response.error(f"as {account.caller}, {detail}".rstrip(", "), 403)
        # A missing blob has another code, so this one points to a wrong account or endpoint.
        if code == "ResourceNotFound":
            return response.error(f"{detail} Check the account and the endpoint", 400)
        if response.status == 412 and code.startswith("Lease"):
            return response.error(detail, 409)
        return response.error(detail)
