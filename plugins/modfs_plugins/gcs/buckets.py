"""Lists, makes and removes buckets."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Sequence
from datetime import datetime

from modfs.plugin import Info
from modfs.plugin.http import Request, expecting
from modfs_plugins.gcs.api import Api, document, split_path
from modfs_plugins.gcs.auth import Identity
from modfs_plugins.gcs.uploads import JSON


class Buckets:
    def __init__(self, api: Api, identity: Identity, project: str | None, location: str | None) -> None:
        self._placement = {"location": location} if location else {}
        self._api, self._identity, self._given_project = api, identity, project

    async def _project(self) -> str:
        project = (
            self._given_project
            or os.environ.get("GOOGLE_CLOUD_PROJECT")
            or await self._api.context.submit_async(self._identity.project, imports=True)
        )
        if not project and self._api.identity == "google":
            raise ValueError("buckets belong to a project; set the option project, or GOOGLE_CLOUD_PROJECT")
        return project or "none"  # An emulator accepts any project name.

    async def list(self) -> Sequence[Info]:
        found, token = [], None
        while True:
            url = self._api.url("/storage/v1/b", project=await self._project(), pageToken=token)
            page = document(await self._api.send(Request("GET", url)))
            with expecting("list of buckets"):
                for item in page.get("items", ()):
                    made = item.get("timeCreated")
                    mtime = datetime.fromisoformat(made).timestamp() if made else None
                    found.append(Info(name=item["name"], is_dir=True, mtime=mtime))
            if not (token := page.get("nextPageToken")):
                return found

    async def make(self, name: str) -> None:
        url = self._api.url("/storage/v1/b", project=await self._project())
        body = json.dumps({"name": split_path(name)[0], **self._placement}).encode()
        if (await self._api.send(Request("POST", url, JSON, body), accept=(409,))).status == 409:
            raise FileExistsError(errno.EEXIST, "somebody has a bucket of this name already")

    async def remove(self, name: str) -> None:
        url = self._api.url(f"/storage/v1/b/{split_path(name)[0]}")
        if (await self._api.send(Request("DELETE", url), accept=(409,))).status == 409:
            raise OSError(errno.ENOTEMPTY, "the bucket still holds objects, old versions or folders")
