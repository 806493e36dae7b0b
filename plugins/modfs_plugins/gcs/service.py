"""Finds the GCS endpoint and the client certificate for it, both of which Google's libraries decide."""

from __future__ import annotations

import os
from typing import NamedTuple

_HOME, _HOME_WITH_MTLS = "https://storage.googleapis.com", "https://storage.mtls.googleapis.com"
# If none of these variables is set, the defaults apply and Google's libraries are not imported, which saves a
# third of a second.
_VARIABLES = (
    "GOOGLE_CLOUD_UNIVERSE_DOMAIN", "GOOGLE_API_USE_CLIENT_CERTIFICATE", "GOOGLE_API_USE_MTLS_ENDPOINT",
    "GOOGLE_API_CERTIFICATE_CONFIG", "API_ENDPOINT_OVERRIDE",
)  # fmt: skip


class Service(NamedTuple):
    endpoint: str
    universe: str | None  # This is None if the user has named the endpoint.
    certificate: tuple[bytes, bytes] | None = None


def find_service(endpoint: str | None) -> Service:
    if not any(map(os.environ.get, _VARIABLES)):
        return Service(endpoint, None) if endpoint else Service(_HOME, "googleapis.com")
    from google.auth.credentials import AnonymousCredentials
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport import mtls
    from google.cloud import storage

    try:
        has_certificate = mtls.should_use_client_cert() and mtls.has_default_client_cert_source()
        certificate = mtls.default_client_cert_source()() if has_certificate else None
    except GoogleAuthError as error:
        raise ValueError(f"cannot load the client certificate for GCS: {error}") from None
    if endpoint:
        return Service(endpoint, None, certificate)
    client = storage.Client(project=None, credentials=AnonymousCredentials())
    mtls_setting = os.environ.get("GOOGLE_API_USE_MTLS_ENDPOINT", "auto")
    uses_mtls = client.api_endpoint == _HOME and (
        mtls_setting == "always" or (mtls_setting == "auto" and certificate)
    )
    return Service(_HOME_WITH_MTLS if uses_mtls else client.api_endpoint, client.universe_domain, certificate)
