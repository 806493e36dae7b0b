"""Finds the account behind a path and its credentials, in adlfs's order, and authorises requests."""

from __future__ import annotations

import base64
import errno
import hmac
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError
from azure.storage.blob import BlobServiceClient

from modfs.plugin import Context, TransientError
from modfs.plugin.http import split_url
from modfs_plugins._renewal import Renewing
from modfs_plugins.azure import hosts

# Each of these options can also be set by the environment variable AZURE_STORAGE_<NAME>.
_WITH_VARIABLES = (
    "account_name",
    "account_key",
    "connection_string",
    "sas_token",
    "client_id",
    "client_secret",
    "tenant_id",
)
_ENDPOINT_OPTIONS = {"connection_string", "endpoint", "account_host"}
OPTIONS = (*_WITH_VARIABLES, "credential", "anon", "account_host", "endpoint", "location_mode")
# This pattern is looser than Azure's rule for containers, because in Microsoft Fabric the container is a
# workspace, whose name has fewer restrictions.
_CONTAINER = re.compile(r"[$\w][\w-]{0,255}", re.ASCII)
_SIGNED_HEADERS = (
    "content-encoding", "content-language", "content-length", "content-md5", "content-type", "date",
    "if-modified-since", "if-match", "if-none-match", "if-unmodified-since", "range",
)  # fmt: skip
_SCOPE = "https://storage.azure.com/.default"


class Tokens:
    """Keeps the token of an azure-identity credential fresh."""

    def __init__(self, context: Context, credential: Any) -> None:
        self._credential = credential
        self._token = Renewing(context, self._fetch)
        # These are the tenant that has given us a token, and the one that the latest 401 has named.
        self._tenant: str | None = None
        self._challenger: str | None = None
        self.name = f"a {type(credential).__name__}"

    async def get(self) -> str:
        return await self._token.get()

    async def follow(self, challenge: str, refused: str) -> bool:
        """Gets a token from the account's tenant, which a 401 names. Says whether a retry could work."""
        if not (match := re.search(r'authorization_uri="?https://[^/\s]+/([\w.-]+)', challenge)):
            return False
        self._challenger = match[1]
        await self._token.get(rejected=refused.removeprefix("Bearer "))
        return True

    def _fetch(self) -> tuple[str, float]:
        # The credential may refuse the tenant that a 401 names, so that one is kept only once it has worked.
        tenant, self._challenger = self._challenger or self._tenant, None
        where = {"tenant_id": tenant} if tenant else {}
        try:
            # Async credentials must work, because they are the only kind that adlfs accepts.
            if inspect.iscoroutinefunction(self._credential.get_token):
                from fsspec.asyn import get_loop, sync

                token = sync(get_loop(), self._credential.get_token, _SCOPE, **where)
            else:
                token = self._credential.get_token(_SCOPE, **where)
        except AzureError as error:
            status = getattr(error, "status_code", None) or 0
            if (
                isinstance(error, ServiceRequestError | ServiceResponseError)
                or status == 429
                or status >= 500
            ):
                raise TransientError(
                    errno.EIO, f"the token service of {self.name} is busy or out of reach"
                ) from error
            reason = f"cannot get a token from {self.name}: {' '.join(str(error).split())[:300]}"
            raise PermissionError(errno.EACCES, f"{reason}; for a public container, set anon") from None
        self._tenant = tenant
        return token.token, token.expires_on


class Account(NamedTuple):
    name: str
    url: str  # The URL has no trailing slash.
    # The user may update a credential object at any time, so we keep the object and not its value.
    secret: AzureNamedKeyCredential | AzureSasCredential | None
    tokens: Tokens | None

    @property
    def key(self) -> str | None:
        return self.secret.named_key.key if isinstance(self.secret, AzureNamedKeyCredential) else None

    @property
    def sas(self) -> str:
        return self.secret.signature.lstrip("?") if isinstance(self.secret, AzureSasCredential) else ""

    @property
    def lake_url(self) -> str | None:
        return hosts.lake_url(self.url)

    def __repr__(self) -> str:
        return f"Account({self.url!r})"

    @property
    def caller(self) -> str:
        if self.tokens:
            return self.tokens.name
        return "the account key" if self.key else "a SAS token" if self.sas else "an anonymous caller"

    def with_sas(self, url: str) -> str:
        return f"{url}{'&' if '?' in url else '?'}{self.sas}" if self.sas else url

    async def authorization(
        self, method: str, url: str, headers: Mapping[str, str], length: int
    ) -> str | None:
        if not self.key:
            return f"Bearer {await self.tokens.get()}" if self.tokens else None
        fields = {name.lower(): value for name, value in headers.items()} | {
            "content-length": str(length or "")
        }
        # Azure sorts an underscore before the digits, unlike ASCII. The sort key replaces it with a space,
        # which does sort there and never occurs in a header's name.
        own = sorted((name for name in fields if name.startswith("x-ms-")), key=lambda n: n.replace("_", " "))
        path, _, query = split_url(url)[1].partition("?")
        lines = [
            method,
            *(fields.get(name, "") for name in _SIGNED_HEADERS),
            *(f"{name}:{fields[name]}" for name in own),
            f"/{self.name}{path}",
            *(f"{name}:{value}" for name, value in sorted((n.lower(), v) for n, v in parse_qsl(query))),
        ]
        # hmac.digest would release the GIL, which a busy thread takes 5 ms to hand back.
        digest = hmac.new(base64.b64decode(self.key), "\n".join(lines).encode(), "sha256").digest()
        return f"SharedKey {self.name}:{base64.b64encode(digest).decode()}"


class Blob(NamedTuple):
    account: Account
    container: str
    name: str


class Accounts:
    def __init__(self, context: Context, options: Mapping[str, Any], for_default: Mapping[str, Any]) -> None:
        variables = {name: os.environ.get(f"AZURE_STORAGE_{name.upper()}") for name in _WITH_VARIABLES}
        placed = {name for name in ("endpoint", "account_host") if options.get(name)}
        own = hosts.endpoint_in({"connection_string": options.get("connection_string")})
        if (
            placed
            and options.get("connection_string")
            and own.get("endpoint") != hosts.endpoint_in(options)["endpoint"]
        ):
            raise ValueError(
                f"a connection_string names its own endpoint, so it cannot go with {min(placed)}"
            )
        # An option overrides an environment variable, even one that comes earlier in adlfs's order.
        if placed:
            del variables["connection_string"]
        if any(map(options.get, ("credential", "account_key", "sas_token", "client_id"))):
            del variables["account_key"], variables["sas_token"]
        self._given = {
            k: v for layer in (variables, options) for k, v in layer.items() if v not in (None, "")
        }
        self._given.setdefault(
            "anon", os.environ.get("AZURE_STORAGE_ANON", "").lower() not in ("false", "0", "f", "")
        )
        if isinstance(self._given["anon"], str):
            raise ValueError("the option 'anon' must be true or false, without quotes")
        # ``_named`` is the only account that URLs may name, or None if they may name any. The option
        # account_name sets it. With a SAS token, AZURE_STORAGE_ACCOUNT_NAME sets it too, because the token
        # would otherwise be sent unchanged to whichever account a URL names.
        self._named = (self._given if "sas_token" in self._given else options).get("account_name")
        self._context, self._for_default = context, for_default
        self._by_host: dict[str, Account] = {}
        has_default = {"connection_string", "account_name", "endpoint"} & self._given.keys()
        # Without a default account, each path names its own.
        self.store_id = self._account("").url if has_default else ""

    def find(self, path: str) -> Blob:
        host, container, name = hosts.split_path(path)
        if not _CONTAINER.fullmatch(container):
            raise ValueError(f"malformed URL: {container!r} is not the name of an Azure container")
        if "\\" in name or len(name) > 1024 or "./" in f"{name}/":
            raise ValueError(
                f"Azure would alter or refuse {name!r}: up to 1024 characters, no '\\', no '.' ending a part"
            )
        return Blob(self._account(host), container, name)

    def default(self) -> Account:
        return self._account("")

    def real_path(self, path: str) -> str:
        """Returns the canonical path, so that the core can tell when two spellings name the same blob."""
        account, container, name = self.find(path)
        return f"{container}@{account.name}@{split_url(account.url)[0].address}/{name}"

    def _account(self, host: str) -> Account:
        return self._by_host.get(host) or self._by_host.setdefault(host, self._resolve(host))

    def _resolve(self, host: str) -> Account:
        given = self._given
        in_url = host.partition(".")[0]
        known = hosts.KNOWN_HOST.fullmatch(host)
        cloud = known[2] if known else "core.windows.net"
        name = self._named or in_url or given.get("account_name")
        secret, tokens = None, None
        if "connection_string" in given:
            client = BlobServiceClient.from_connection_string(given["connection_string"])
        else:
            url = given.get("endpoint") or ("account_host" in given and f"https://{given['account_host']}")
            if not url and not (name and (not host or known)):
                raise ValueError(
                    "az:// needs an account: set the option account_name, account_host or connection_string, "
                    "or AZURE_STORAGE_ACCOUNT_NAME"
                )
            secret = self._secret(name, hosts.CLOUDS[cloud])
            if hasattr(secret, "get_token"):
                secret, tokens = None, Tokens(self._context, secret)
            client = BlobServiceClient(url or f"https://{name}.blob.{cloud}", secret)
        name = (
            getattr(client.credential, "account_name", None)
            or (known and not given.keys() & _ENDPOINT_OPTIONS and name)
            or client.account_name
            or name
            or ""
        )
        if any(other and other != name for other in (in_url, self._named)):
            raise ValueError(f"the Azure options are for the account {name!r}, not {in_url or self._named!r}")
        is_secondary = given.get("location_mode") == "secondary"
        url, _, sas = (client.secondary_endpoint if is_secondary else client.url).partition("?")
        if tokens and not url.startswith("https:"):
            raise ValueError("a token goes only to an https:// endpoint")
        key = getattr(client.credential, "account_key", None)
        try:
            base64.b64decode(key or "", validate=True)
        except ValueError:
            raise ValueError("the Azure account key is not in base64") from None
        if not isinstance(secret, AzureNamedKeyCredential | AzureSasCredential):
            secret = AzureNamedKeyCredential(name, key) if key else AzureSasCredential(sas) if sas else None
        return Account(name, url.rstrip("/"), secret, tokens)

    def _secret(self, name: str | None, authority: str | None) -> Any:
        given = self._given
        if "credential" in given:
            return given["credential"]
        if "account_key" in given:
            return (
                {"account_name": name, "account_key": given["account_key"]} if name else given["account_key"]
            )
        if "sas_token" in given:
            return given["sas_token"]
        if "client_id" not in given and given["anon"]:
            return None
        from azure import identity

        login = {"authority": authority} if authority and "AZURE_AUTHORITY_HOST" not in os.environ else {}
        if "client_id" in given:
            return identity.ClientSecretCredential(
                *(given.get(k, "") for k in ("tenant_id", "client_id", "client_secret")), **login
            )
        return identity.DefaultAzureCredential(**{**login, **self._for_default})
