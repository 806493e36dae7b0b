"""Lists, makes and removes buckets."""

from __future__ import annotations

import errno
from collections.abc import Iterator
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

    def list(self) -> Iterator[Info]:
        token = None
        while True:
            # AWS refuses to list an account that may have over 10,000 buckets, except in pages.
            query: dict[str, object] = {"max-buckets": 1000, "continuation-token": token}
            root = self._api.document(Request("GET", target("", query)))
            with expecting("list of buckets"):
                for item in root.iterfind("Buckets/Bucket"):
                    made = item.findtext("CreationDate")
                    mtime = datetime.fromisoformat(made).timestamp() if made else None
                    yield Info(name=item.findtext("Name", ""), is_dir=True, mtime=mtime)
            if not (token := root.findtext("ContinuationToken")) or token == query["continuation-token"]:
                return

    def make(self, name: str) -> None:
        region, body = self._account.region, ""
        if region != "us-east-1":  # That region is the default, and must not be named.
            place = element("LocationConstraint", region)
            body = f'<CreateBucketConfiguration xmlns="{_NAMESPACE}">{place}</CreateBucketConfiguration>'
        try:
            self._api.send(Request("PUT", target(name), {}, body.encode()))
        except RefusedError as error:
            if "BucketAlready" in str(error):
                raise FileExistsError(errno.EEXIST, error.strerror) from None
            raise

    def remove(self, name: str) -> None:
        try:
            self._api.send(Request("DELETE", target(name)))
        except RefusedError as error:
            if "BucketNotEmpty" in str(error):  # It may hold old versions, which no listing shows.
                raise OSError(errno.ENOTEMPTY, error.strerror) from None
            raise
