"""Lists, makes and removes containers."""

from __future__ import annotations

from collections.abc import Sequence
from email.utils import parsedate_to_datetime

from modfs.plugin import Info
from modfs.plugin.http import Request, expecting
from modfs_plugins.azure.account import Accounts, Blob
from modfs_plugins.azure.api import Api


class Containers:
    def __init__(self, api: Api, accounts: Accounts) -> None:
        self._api, self._accounts = api, accounts

    async def list(self) -> Sequence[Info]:
        """Lists the containers of the account that the options name."""
        account, found, marker = Blob(self._accounts.default(), "", ""), [], None
        while True:
            root = (
                await self._api.send(Request("GET", self._api.url(account, comp="list", marker=marker)))
            ).xml()
            with expecting("list of containers"):
                for item in root.iterfind("Containers/Container"):
                    changed = item.findtext("Properties/Last-Modified")
                    mtime = parsedate_to_datetime(changed).timestamp() if changed else None
                    found.append(Info(name=item.findtext("Name", ""), is_dir=True, mtime=mtime))
            if not (marker := root.findtext("NextMarker")):
                return found

    async def make(self, path: str) -> None:
        await self._api.send(Request("PUT", self._url(path)))

    async def remove(self, path: str) -> None:
        """Deletes a container. Azure would delete its blobs too, but the core has just found it empty."""
        await self._api.send(Request("DELETE", self._url(path)))

    def _url(self, path: str) -> str:
        return self._api.url(self._api.find(path), restype="container")
