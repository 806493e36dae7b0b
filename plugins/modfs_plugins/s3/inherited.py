"""Preserves an object's ACL, tags and some headers, which S3 does not carry over when modfs rewrites it.

An append or a rename must keep these, or else fail before it changes anything. A caller who may not read them
cannot even tell whether there are any. So if S3 refuses to show them, the change fails, unless the option
``drop_unreadable`` is set.
"""

from __future__ import annotations

import errno
from urllib.parse import quote, urlencode
from xml.etree.ElementTree import Element

from modfs.cache import ExpiringLRUCache
from modfs.plugin import TransientError
from modfs.plugin.http import Request, Response
from modfs_plugins._objects import as_utf8
from modfs_plugins.s3.api import Api, split_path, target

# A bucket whose ACLs are turned on is noticed after this long.
_OWNERSHIP_SECONDS = 10.0
_CRASHES = 3
_GRANTEES = {"ID": "id", "URI": "uri", "EmailAddress": "emailAddress"}


def _is_minio(response: Response) -> bool:
    return response.headers.get("server") == "MinIO"


class Inherited:
    """Each method returns the headers that give a new object what the old one has."""

    def __init__(self, api: Api, drop_unreadable: bool) -> None:
        self._api, self._drop_unreadable = api, drop_unreadable
        self._buckets_without_acls = ExpiringLRUCache[str, bool](_OWNERSHIP_SECONDS, 1000)

    async def _subresource(self, path: str, **query: object) -> Element | None:
        """Fetches a subresource, such as the ACL. Returns None if it is missing or the store lacks it."""
        request = Request("GET", target(path, query))
        response = await self._api.exchange(request)
        if "acl" in query and await self._always_crashes(path, request, response):
            return None
        # MinIO has no ACLs, but says so only to a caller who may read the bucket's policy.
        if "acl" in query and response.status == 403 and _is_minio(response):
            return None
        try:
            if response.status >= 300:
                raise self._api.error(request, response)
            return await self._api.document(request, response)
        except (TransientError, PermissionError):
            raise
        except OSError:
            return None

    async def _always_crashes(self, path: str, request: Request, response: Response) -> bool:
        """Says whether the store serves the object, and yet crashes on this one request every time.

        It then has nothing to show, and would otherwise be retried until the timeout. S3 describes each of
        its own errors in XML, and a gateway that is in trouble would fail the HEADs in between too.
        """
        for _ in range(_CRASHES):
            if self._api.is_aws or response.status != 500 or b"<Error" in response.body:
                return False
            await self._api.send(Request("HEAD", target(path)))
            response = await self._api.exchange(request)
        return response.status == 500

    def _refused(self, what: str, permission: str) -> dict[str, str]:
        if self._drop_unreadable:
            return {}
        advice = f"allow {permission}, or set the option drop_unreadable if objects here have none"
        raise PermissionError(
            errno.EACCES, f"the object's {what} cannot be read, and would be lost; {advice}"
        )

    async def headers_and_tags(self, path: str, version_id: str | None, head: Response) -> dict[str, str]:
        kept = {"expires": as_utf8(head.headers["expires"])} if "expires" in head.headers else {}
        # S3 counts an object's tags only for a caller who may read them, but MinIO does so for everyone.
        if _is_minio(head) and "x-amz-tagging-count" not in head.headers:
            return kept
        try:
            root = await self._subresource(path, tagging="", versionId=version_id)
        except PermissionError:
            return kept | self._refused("tags", "s3:GetObjectTagging")
        if root is None or root.find(".//Tag") is None:
            return kept
        tags = [(tag.findtext("Key", ""), tag.findtext("Value", "")) for tag in root.iter("Tag")]
        return kept | {"x-amz-tagging": urlencode(tags, quote_via=quote)}

    async def acl(self, path: str) -> dict[str, str]:
        if await self._has_no_acls(split_path(path)[0]):
            return {}
        try:
            root = await self._subresource(path, acl="")
        except PermissionError:
            return self._refused("ACL", "s3:GetObjectAcl")
        if root is None:
            return {}
        grants: dict[str, list[str]] = {}
        for grant in root.iter("Grant"):
            header = "x-amz-grant-" + grant.findtext("Permission", "").lower().replace("_", "-")
            for tag, kind in _GRANTEES.items():
                if name := grant.findtext(f"Grantee/{tag}"):
                    grants.setdefault(header, []).append(f'{kind}="{name}"')
                    break
        # Every new object already gives its owner full control, so that grant alone needs no header. A bucket
        # that has ACLs turned off would refuse the header.
        if grants == {"x-amz-grant-full-control": [f'id="{root.findtext("Owner/ID")}"']}:
            return {}
        return {header: ",".join(names) for header, names in grants.items()}

    async def _has_no_acls(self, bucket: str) -> bool:
        """Most buckets have ACLs turned off, and one question then saves a request for each object."""
        if (answer := self._buckets_without_acls.get(bucket)) is None:
            answer = await self._api.context.share_async((self, bucket), lambda: self._ask_about_acls(bucket))
            self._buckets_without_acls.put(bucket, answer)
        return answer

    async def _ask_about_acls(self, bucket: str) -> bool:
        try:
            root = await self._subresource(bucket, ownershipControls="")
        except PermissionError:
            return False
        return root is not None and root.findtext(".//ObjectOwnership") == "BucketOwnerEnforced"
