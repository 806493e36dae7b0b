"""Deletes in batches, which Google's client encodes and decodes."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from modfs.plugin.http import Client, RefusedError, Request
from modfs_plugins.gcs.api import Api, object_path


class _Session:
    """Replaces the client's requests.Session, so that a batch is sent through modfs's own client."""

    is_mtls = False

    def __init__(self, client: Client, url: str, authorization: Mapping[str, str]) -> None:
        self._client, self._url, self._authorization = client, url, authorization

    def request(self, method: str, url: str, headers: Mapping[str, str], data: Any = None, **_: Any) -> Any:
        response = requests.Response()
        # The client also asks for the bucket's metadata, but only for tracing. That request is never sent,
        # and gets a made-up 403.
        if method != "POST":
            response.status_code, response.raw = 403, io.BytesIO()
            response.request = requests.Request(method, url).prepare()
            return response
        headers = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
        reply = self._client.send(
            Request(method, self._url, {**headers, **self._authorization}, data.encode())
        )
        response.status_code, response.raw = reply.status, io.BytesIO(reply.body)
        response.headers.update(reply.headers)
        return response


def delete(api: Api, sender: Client, authorization: Mapping[str, str], paths: Sequence[str]) -> list[int]:
    """Deletes the paths in one batch, and returns the HTTP status for each."""
    session: Any = _Session(sender, api.url("/batch/storage/v1", userProject=api.user_project), authorization)
    client = storage.Client(
        None, AnonymousCredentials(), session, client_options={"api_endpoint": api.endpoint}
    )
    batch = client.batch(raise_exception=False)
    payer = {"userProject": api.user_project} if api.user_project else None
    for path in paths:
        batch.api_request(method="DELETE", path=object_path(path), query_params=payer)
    try:
        return [response.status_code for response in batch.finish(raise_exception=False)]
    except (RefusedError, FileNotFoundError, PermissionError, ValueError):
        # This server does not take the batch, so the core will delete the paths one by one.
        return [501] * len(paths)
