"""Deletes in batches, which Google's client encodes and decodes."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from modfs.plugin.http import RefusedError, Request
from modfs_plugins.gcs.api import Api, object_path


class _Session:
    """Stands in for the client's requests.Session, so that a batch goes the way of all other requests."""

    is_mtls = False

    def __init__(self, api: Api) -> None:
        self._api = api

    def request(self, method: str, url: str, headers: Mapping[str, str], data: Any = None, **_: Any) -> Any:
        response = requests.Response()
        if method != "POST":  # the client would like the bucket's metadata, for its traces
            response.status_code, response.raw = 403, io.BytesIO()
            response.request = requests.Request(method, url).prepare()
            return response
        headers = {name: value for name, value in headers.items() if name.lower() != "accept-encoding"}
        reply = self._api.send(Request(method, url, headers, data.encode()))
        response.status_code, response.raw = reply.status, io.BytesIO(reply.body)
        response.headers.update(reply.headers)
        return response


def delete(api: Api, paths: Sequence[str]) -> list[int]:
    """Returns the status of each."""
    session: Any = _Session(api)
    client = storage.Client(
        None, AnonymousCredentials(), session, client_options={"api_endpoint": api.endpoint}
    )
    batch = client.batch(raise_exception=False)
    payer = {"userProject": api.user_project} if api.user_project else None
    for path in paths:
        batch.api_request(method="DELETE", path=object_path(path), query_params=payer)
    try:
        return [response.status_code for response in batch.finish(raise_exception=False)]
    except (RefusedError, FileNotFoundError, ValueError):  # no batches here, so the core goes one by one
        return [501] * len(paths)
