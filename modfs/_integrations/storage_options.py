"""Translates the ``storage_options`` and the per-call arguments of s3fs, gcsfs, adlfs and fsspec's HTTP.

Programs pass options in the spelling of the library that modfs replaces. The tables here flatten nested
options, rename those that modfs has under another name, and drop those that only tune the other library. Any
other option goes to the plugin, which raises an error if it does not know the name.

Options are translated only for gs, s3, http and https. The plugin of any other scheme, including az, gets
them as they were given. Per-call arguments are translated for every scheme.
"""

from __future__ import annotations

import collections
import io
import weakref
from collections.abc import Mapping
from typing import Any

from modfs._api.default import default
from modfs._api.engine import Engine, cloud_variables
from modfs._api.filesystem import FileSystem
from modfs._model.ops import PROPERTIES, WriteRequest
from modfs._model.settings import SCALAR_NAMES, for_call
from modfs._store.connection import check_options


class LackingError(ValueError):
    """modfs lacks an option or an argument, which a stand-in then leaves to the real library."""


# fsspec and its users pass these to any file system.
GENERIC = {
    "asynchronous",
    "loop",
    "auto_mkdir",
    "use_listings_cache",
    "listings_expiry_time",
    "max_paths",
    "batch_size",
}
# These options tune the other libraries and have no effect here. docs/fsspec.md lists them. The exception is
# block_size: without ``mimic``, ``configured`` takes it as the modfs setting of that name.
_IGNORED_OPTIONS = {
    "default_block_size", "default_fill_cache", "default_cache_type", "cache_regions", "max_concurrency",
    "fixed_upload_size", "local_expiry_check", "use_ssl", "consistency", "cache_timeout", "secure_serialize",
    "check_connection", "requests_timeout", "cache_type", "cache_options", "simple_links",
    "same_scheme", "max_pool_connections", "retries", "connect_timeout", "read_timeout", "tcp_keepalive",
    "user_agent", "user_agent_extra", "trust_env", "chunksize", "fill_cache", "size", "refresh", "batch_size",
    "block_size", "request_checksum_calculation", "response_checksum_validation", "user_agent_appid",
    "parameter_validation", "payload_signing_enabled", "batchsize", "concurrency",
    "blocksize",
}  # fmt: skip
_SPELLINGS = {
    "anon": "anonymous",
    "endpoint_url": "endpoint",
    **dict.fromkeys(("key", "username", "aws_access_key_id"), "access_key_id"),
    **dict.fromkeys(("secret", "password", "aws_secret_access_key"), "secret_access_key"),
    **dict.fromkeys(("token", "aws_session_token"), "session_token"),
    "region_name": "region",
    "profile_name": "profile",
    "default_location": "location",
}
_ARGUMENTS = {
    "ContentType": "content_type",
    "ContentEncoding": "content_encoding",
    "Metadata": "metadata",
    "CacheControl": "cache_control",
    "ContentDisposition": "content_disposition",
    "ContentLanguage": "content_language",
    "StorageClass": "storage_class",
    "ServerSideEncryption": "encryption",
    **dict.fromkeys(("SSEKMSKeyId", "kms_key_name"), "kms_key"),
    "ACL": "acl",
    **dict.fromkeys(("VersionId", "generation"), "version_id"),
    **dict.fromkeys(("IfMatch", "if_generation_match"), "if_version"),
}
_NESTED_OPTIONS = ("client_kwargs", "config_kwargs", "session_kwargs", "s3")
_NESTED_ARGUMENTS = ("s3_additional_kwargs", "fixed_key_metadata", "properties")
# The adapter reads these options itself, so they are not passed to the plugins of gs, s3, http and https.
_OWN = ("s3_additional_kwargs", "version_aware", "access")

# fsspec makes an instance for each thread. Those with equal options share a FileSystem, and so its caches.
_made: weakref.WeakValueDictionary[str, FileSystem] = weakref.WeakValueDictionary()
# fsspec drops its instances often, so these references keep their FileSystems, with their caches.
_recently_made = collections.deque[FileSystem](maxlen=16)


def _flattened(given: Mapping[str, Any], nested: tuple[str, ...]) -> dict[str, Any]:
    inner = (
        {k: v for name in nested for k, v in _flattened(given.get(name) or {}, nested).items()}
        if given
        else {}
    )
    return inner | {name: value for name, value in given.items() if name not in nested and value is not None}


def _google_identity(token: Any) -> dict[str, Any]:
    if isinstance(token, Mapping):
        import google.auth

        return {"credentials": google.auth.load_credentials_from_dict(dict(token))[0]}
    if not isinstance(token, str):
        return {"credentials": token}
    if token in ("browser", "cache"):
        raise LackingError(f"modfs has no token={token!r}; log in with gcloud, or give a key file")
    if token.startswith("ya29."):  # Google's OAuth access tokens start with this prefix.
        from google.oauth2.credentials import Credentials

        return {"credentials": Credentials(token)}
    return {"anon": {"anonymous": True}, "google_default": {}, "cloud": {}}.get(token, {"key_file": token})


def _plugin_options(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options under the plugin's names. Unknown ones are kept, for the plugin to refuse."""
    if scheme not in ("gs", "s3", "http", "https"):
        return dict(given)
    options = {
        k: v
        for k, v in _flattened(given, _NESTED_OPTIONS).items()
        if k not in (*_IGNORED_OPTIONS, *_OWN, "timeout")
    }
    if scheme in ("http", "https") and _flattened(given, _NESTED_OPTIONS).get("trust_env"):
        options["netrc"] = True
    if scheme == "gs":
        project, payer = options.pop("project", None), options.pop("requester_pays", False)
        if payer is True and not project:
            raise LackingError("requester_pays needs the project to bill")
        if project:
            options["project"] = project
        if payer:
            options["user_project"] = project if payer is True else payer
        if given.get("access", "read_only") not in ("read_only", "read_write", "full_control"):
            raise ValueError(
                f"access is 'read_only', 'read_write' or 'full_control', not {given['access']!r}"
            )
        if "token" in options:
            options |= _google_identity(options.pop("token"))
    if scheme == "s3":
        if (verify := options.pop("verify", True)) is False:
            raise LackingError("modfs always verifies certificates; give verify the path of your CA bundle")
        if verify is not True:
            options["ca_bundle"] = str(verify)
        # botocore.UNSIGNED is recognised by the name of its class, so that botocore need not be imported.
        if type(signature := options.pop("signature_version", "s3v4")).__name__ == "UNSIGNED":
            options["anonymous"] = True
        elif signature not in ("s3v4", "v4"):
            raise LackingError(f"modfs has no signature_version {signature!r}")
    options = {_SPELLINGS.get(name, name): value for name, value in options.items()}
    if scheme == "s3" and options.get("anonymous"):
        # After a refusal, pandas tries again with anon=True added to the same options.
        for name in ("access_key_id", "secret_access_key", "session_token", "profile"):
            options.pop(name, None)
    return options


def as_connection_options(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the options as ``_plugin_options`` does, but takes those that modfs lacks too."""
    if scheme == "az":
        return {name: value for name, value in given.items() if value is not None}
    names = _SPELLINGS | {"verify": "ca_bundle", "session" if scheme == "s3" else "token": "credentials"}
    flat = _flattened(given, _NESTED_OPTIONS)
    if scheme == "gs" and flat.get("token") in ("google_default", "cloud"):  # These name no identity.
        del flat["token"]
    return {names.get(name, name): value for name, value in flat.items()}


def check(scheme: str, given: Mapping[str, Any]) -> None:
    """Raises LackingError if the options of s3fs, gcsfs or adlfs ask for something that modfs lacks."""
    own = {
        *GENERIC,
        *SCALAR_NAMES,
        "options",
        "filesystem",
        "skip_instance_cache",
        "metadata_ttl",
        "properties",
    }
    rest = {name: value for name, value in given.items() if name not in own and value is not None}
    _refuse_unknown_arguments(_arguments(rest.get("s3_additional_kwargs") or {}))
    if isinstance(rest.get("token"), Mapping):  # To load the key can wait until it is needed.
        del rest["token"]
    if not (options := _plugin_options(scheme, rest)):
        return
    try:
        check_options(default()._engine.registry.find(scheme), options)
    except ValueError as refusal:
        raise LackingError(f"modfs has an {str(refusal).partition(', which takes')[0]}") from None


def configured(base: FileSystem, scheme: str, given: Mapping[str, Any]) -> FileSystem:
    """Returns a FileSystem that is configured like ``base``, with the given options applied on top.

    Names of modfs settings apply to the FileSystem, and the other options go to the scheme's plugin.
    """
    engine, environment = base._engine, cloud_variables()

    def make() -> FileSystem:
        changed = {name: given[name] for name in SCALAR_NAMES if given.get(name) is not None}
        if changed.get("block_size") == 0:  # In fsspec, 0 asks for a stream and is not a size.
            del changed["block_size"]
        rest = {name: value for name, value in given.items() if name not in (*SCALAR_NAMES, "options")}
        extra = _plugin_options(engine.registry.canonical(engine.registry.remotes.get(scheme, scheme)), rest)
        if "metadata_ttl" in changed:
            # It is passed as an option too, so that it overrides a value that is set for a URL prefix.
            extra["metadata_ttl"] = changed["metadata_ttl"]
        if not (changed or extra or given.get("options")) and environment == engine.environment:
            return base
        settings = for_call(engine.settings, {scheme: extra} if extra else {}, changed)
        filesystem = FileSystem._over(Engine(for_call(settings, given.get("options") or {}, {}), base=engine))
        filesystem._engine.check_options()
        for plugin in engine.registry.registered.values():
            filesystem.register(plugin, replace=True)
        return filesystem

    key = repr((engine.token, scheme, sorted(given.items()), environment))
    if (found := _made.get(key)) is None:
        # Several threads may each make a FileSystem, but all of them then use the first one.
        _recently_made.append(found := _made.setdefault(key, make()))
    return found


def _arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    flat = _flattened(given, _NESTED_ARGUMENTS)
    if settings := flat.pop("content_settings", None):  # adlfs groups the content headers here.
        fields = settings if isinstance(settings, Mapping) else vars(settings)
        flat = {name: value for name, value in fields.items() if value} | flat
    if flat.get("IfNoneMatch") == "*":
        flat["exclusive"] = bool(flat.pop("IfNoneMatch"))
    flat.pop("timeout", None)
    flat["exclusive"] = not flat.pop("overwrite", True) or flat.get("exclusive", False)
    return {
        _ARGUMENTS.get(k, k): v
        for k, v in flat.items()
        if k not in _IGNORED_OPTIONS and v is not False and v != ""
    }


def version_in(arguments: Mapping[str, Any]) -> str | None:
    """Returns the id of the version that the arguments of a read ask for, if any.

    Libraries pass many unrelated arguments to a read, so unknown ones are ignored. A capitalised name is
    refused, however, because it is a parameter of S3's API and may matter.
    """
    found = _arguments(arguments) if arguments else {}
    if refused := [name for name in found if name[0].isupper() or name in ("requester_pays", "if_version")]:
        raise LackingError(f"modfs cannot honour the argument {refused[0]!r} on a read")
    return str(found["version_id"]) if "version_id" in found else None


def _refuse_unknown_arguments(found: Mapping[str, Any]) -> None:
    known = (*PROPERTIES, "content_type", "content_encoding", "metadata", "exclusive", "if_version")
    if refused := sorted(found.keys() - known):
        raise LackingError(f"modfs cannot honour the argument {refused[0]!r} on a write")


def write_request(
    options: Mapping[str, Any], arguments: Mapping[str, Any], *, exclusive: bool
) -> WriteRequest:
    if options.get("access") == "read_only":
        raise io.UnsupportedOperation("this file system was made with access='read_only'")
    found = _arguments(options.get("s3_additional_kwargs") or {}) | _arguments(arguments)
    exclusive |= found.pop("exclusive", False)
    version = str(found.pop("if_version", "")).strip('"') or None
    fields = {
        name: found.pop(name) for name in ("content_type", "content_encoding", "metadata") if name in found
    }
    _refuse_unknown_arguments(found)
    fields = {name: value for name, value in fields.items() if value}
    if version == "0":  # To GCS, generation 0 means that the file must not exist.
        exclusive, version = True, None
    return WriteRequest(exclusive=exclusive, if_version=version, properties=found or None, **fields)
