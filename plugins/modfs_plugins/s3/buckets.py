"""Lists, makes and removes buckets."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from datetime import datetime

from modfs.plugin import Info
from modfs.plugin.http import RefusedError, Request, expecting
from modfs_plugins._objects import element
from modfs_plugins.s3.account import Account
from modfs_plugins.s3.api import Api, target

_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


class Buckets:
    def __init__(self, api: Api, account: Account) -> None:
        self._api, self._account = api, account

    async def list(self) -> Sequence[Info]:
        found, token = [], None
        # AWS lists an account that may have over 10,000 buckets only in pages, but R2 refuses a page size.
        page_size = 1000 if self._api.is_aws else None
        while True:
            query: dict[str, object] = {"max-buckets": page_size, "continuation-token": token}
            root = await self._api.document(Request("GET", target("", query)))
            with expecting("list of buckets"):
                for item in root.iterfind("Buckets/Bucket"):
                    made = item.findtext("CreationDate")
                    mtime = datetime.fromisoformat(made).timestamp() if made else None
                    found.append(Info(name=item.findtext("Name", ""), is_dir=True, mtime=mtime))
            if not (token := root.findtext("ContinuationToken")) or token == query["continuation-token"]:
                return found

    async def make(self, name: str) -> None:
        # The first region is the default, and must not be named. A region from the AWS configuration means
        # nothing to another store, so it is sent only if that store insists on one.
        may_name = self._account.region != "us-east-1"
        names_region = may_name and (self._api.is_aws or self._account.has_given_region)
        try:
            await self._create(name, names_region)
        except RefusedError as error:
            if names_region or not may_name or "LocationConstraint" not in str(error):
                raise
            await self._create(name, names_region=True)

    async def _create(self, name: str, names_region: bool) -> None:
        place = element("LocationConstraint", self._account.region)
        body = f'<CreateBucketConfiguration xmlns="{_NAMESPACE}">{place}</CreateBucketConfiguration>'
        try:
            await self._api.send(Request("PUT", target(name), {}, body.encode() if names_region else b""))
        except RefusedError as error:
            if "BucketAlready" in str(error):
                raise FileExistsError(errno.EEXIST, error.strerror) from None
            raise

    async def remove(self, name: str) -> None:
        try:
            await self._api.send(Request("DELETE", target(name)))
        except RefusedError as error:
            if "BucketNotEmpty" in str(error):  # It may hold old versions, which no listing shows.
                raise OSError(errno.ENOTEMPTY, error.strerror) from None
            raise
