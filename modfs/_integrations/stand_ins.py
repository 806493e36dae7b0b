"""The classes that take the places of s3fs, gcsfs and adlfs, each with its library's habits.

A stand-in for any other scheme, or for a FileSystem of the user's own, is a subclass that is made at run
time. Pickle cannot import such a class by name, so every adapter is pickled as a call of ``_rebuild``.
"""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import fsspec

from modfs._api.default import default
from modfs._api.filesystem import FileSystem
from modfs._files.remote import RemoteFile
from modfs._integrations import real_classes
from modfs._integrations.fallback import Library, StandIn
from modfs._integrations.fsspec import ModfsFileSystem
from modfs._model.errors import os_error
from modfs._model.info import Info
from modfs._model.urls import LOCAL_SCHEME, bucket_of


def _names(text: str) -> frozenset[str]:
    """Returns each name, and its twin with an underscore, which is the coroutine."""
    return frozenset(start + name for name in text.split() for start in ("", "_"))


class S3FileSystem(StandIn):
    """modfs in the place of s3fs. It takes the same arguments, and leaves what it lacks to the real one."""

    protocol = ("s3", "s3a")
    _scheme = _passes_for = "s3"
    # S3 itself reports success for the delete of a missing key, and s3fs passes that on.
    _ignores_missing_files = True
    _library = Library(
        "s3fs", "S3FileSystem", ("anon", "endpoint_url", "key", "secret", "token"),
        {
            "anon": False, "endpoint_url": None, "key": None, "secret": None, "token": None, "use_ssl": True,
            "client_kwargs": {}, "config_kwargs": {}, "s3_additional_kwargs": {}, "requester_pays": False,
            "version_aware": False, "default_block_size": 50 << 20, "default_fill_cache": True,
            "default_cache_type": "readahead", "max_concurrency": 10, "cache_regions": False,
            "fixed_upload_size": False,
        },
        _names(
            "s3 get_s3 call_s3 session set_session connect close_session get_delegated_s3pars metadata "
            "get_tags put_tags getxattr setxattr chmod merge list_multipart_uploads abort_mpu "
            "clear_multipart_uploads bulk_delete is_bucket_versioned make_bucket_versioned "
            "invalidate_region_cache lsdir iterdir kwargs req_kw retries connect_timeout read_timeout"
        ),
    )  # fmt: skip
    _is_folder_enough = True

    def cat_file(self, path: str, start: Any = None, end: Any = None, *more: Any, **kwargs: Any) -> bytes:
        if isinstance(start, str) or more:  # s3fs takes a version's id before the range.
            kwargs["version_id"], start, end = start, end, next(iter(more), None)
        return super().cat_file(path, start, end, **kwargs)

    def checksum(self, path: str, refresh: bool = False) -> int:
        with contextlib.suppress(ValueError):
            return int((self._info_of(path, {"refresh": True})[1].version or "").partition("-")[0], 16)
        return super().checksum(path)

    def mkdir(self, path: str, acl: Any = False, create_parents: bool = True, **kwargs: Any) -> None:  # type: ignore[override]
        bucket = bucket_of(name := self._strip_protocol(path))
        if name != bucket and self._may_have(bucket):
            super().mkdir(name)
        elif name != bucket and not create_parents:
            raise os_error(errno.ENOENT, f"s3://{bucket}", "No such bucket")
        elif region := kwargs.pop("region_name", None):
            type(self)(**{**self.storage_options, "region_name": region}).mkdir(bucket, acl, **kwargs)
        else:
            self._known_buckets.discard(bucket)
            if not kwargs.get("exist_ok") and self._may_have(bucket):
                raise os_error(errno.EEXIST, f"s3://{bucket}")
            super().mkdir(bucket, acl=acl, **kwargs)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self.mkdir(path, exist_ok=exist_ok)

    def rmdir(self, path: str) -> None:
        if "/" in self._strip_protocol(path) and self.ls(path):
            raise FileExistsError(errno.ENOTEMPTY, "Directory not empty", self._resolve(path)[1])
        super().rmdir(path)

    def _details(self, name: str, info: Info, url: str) -> dict[str, Any]:
        details = super()._details(name, info, url)
        is_from_head = info.metadata is not None or "/" not in name
        return {"VersionId": None} | details if is_from_head else details

    def modified(self, path: str, **kwargs: Any) -> datetime:
        if self._info_of(path, kwargs)[1].is_dir:
            raise os_error(errno.EISDIR, self._resolve(path)[1])
        return super().modified(path, **kwargs)

    def _reply_to_write(self, info: Info) -> Any:
        return {"ETag": f'"{info.version}"'} | ({"VersionId": info.version_id} if info.version_id else {})


class GCSFileSystem(StandIn):
    """modfs in the place of gcsfs. It takes the same arguments, and leaves what it lacks to the real one.

    As with gcsfs, an object that is stored with the Content-Encoding gzip is inflated.
    """

    protocol = ("gs", "gcs")
    _scheme = _passes_for = "gs"
    _inflates = _guesses_on_open = True
    _library = Library(
        "gcsfs", "GCSFileSystem", ("project", "access", "token"),
        {
            "requester_pays": False, "version_aware": False, "default_location": None, "consistency": "none",
            "default_block_size": 5 << 20, "timeout": None, "cache_timeout": None, "session_kwargs": {},
        },
        _names(
            "project credentials session set_session close_session call buckets make_bucket_requester_pays "
            "getxattr setxattrs merge on_google base location scopes retries requests_timeout"
        ),
    )  # fmt: skip

    def __getattr__(self, name: str) -> Any:
        if name == "project" and (project := vars(self).get("_options", {}).get(name)):
            return project
        return super().__getattr__(name)

    def _decoded(self, file: Any) -> Any:
        # A caller decompresses a file that is named as compressed, and it must be decompressed only once.
        is_encoded = isinstance(file.raw, RemoteFile) and file.raw.content_encoding() == "gzip"
        return file.inflated() if is_encoded and not file.name.endswith((".gz", ".tgz", ".bgz")) else file

    def _details(self, name: str, info: Info, url: str) -> dict[str, Any]:
        details = super()._details(name, info, url)
        if info.mtime is not None and not info.is_dir:
            # Each write makes a new object, so its two times differ only after a change of its metadata.
            details["mtime"] = details["ctime"] = datetime.fromtimestamp(info.mtime, UTC)
            details |= {
                "timeCreated": details["updated"],
                "bucket": bucket_of(name),
                "kind": "storage#object",
            }
        return details

    def mkdir(
        self, path: str, create_parents: bool = False, location: str | None = None, **kwargs: Any
    ) -> None:
        bucket = bucket_of(name := self._strip_protocol(path))
        maker = type(self)(**{**self.storage_options, "default_location": location}) if location else self
        is_missing = create_parents and name != bucket and not self._may_have(bucket)
        StandIn.mkdir(maker, bucket if is_missing else name, **kwargs)

    def url(self, path: str, expires: int = 3600, **kwargs: Any) -> str:
        """gcsfs gives the object's plain address here, and no signed one."""
        return str(self._real("modfs has no unsigned url", asynchronous=False).url(path, **kwargs))

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **kwargs: Any) -> Any:
        deleted = super().rm(path, recursive, maxdepth, **kwargs)
        if isinstance(path, list) and path and not deleted:
            raise os_error(errno.ENOENT, self._resolve(path[0])[1])
        return deleted


class AzureBlobFileSystem(StandIn):
    """modfs in the place of adlfs. It takes the same arguments, and leaves what it lacks to the real one."""

    protocol = ("az", "abfs", "abfss")
    _scheme = _passes_for = "az"
    _library = Library(
        "adlfs", "AzureBlobFileSystem",
        ("account_name", "account_key", "connection_string", "credential", "sas_token"),
        {"version_aware": False, "default_fill_cache": True, "default_cache_type": "bytes"},
        _names(
            "account_name account_key connection_string credential sync_credential sas_token client_id "
            "client_secret tenant_id anon account_host account_url service_client do_connect getxattr "
            "setxattrs max_concurrency kwargs assume_container_exists"
        ),
    )  # fmt: skip

    def __getattr__(self, name: str) -> Any:
        given = vars(self).get("_options", {}).get(name)
        return given if given is not None and name in self._library.members else super().__getattr__(name)


_FOR_LIBRARIES = {"s3": S3FileSystem, "gs": GCSFileSystem, "az": AzureBlobFileSystem}


def replace(schemes: Sequence[str], base: FileSystem | None, mimic: bool) -> None:
    if not schemes:
        raise ValueError("name the schemes to replace, as in replace_in_fsspec('gs', 's3')")
    for stand_in in [_stand_in_class(scheme, base, mimic) for scheme in schemes]:
        # An instance from before may have been made for a default FileSystem that has since been replaced.
        stand_in.clear_instance_cache()
        for name in stand_in.protocol:
            fsspec.register_implementation(name, stand_in, clobber=True)
    real_classes.install()


def _stand_in_class(scheme: str, base: FileSystem | None, mimic: bool) -> type[ModfsFileSystem]:
    """Returns the fsspec class for a scheme and for its other names."""
    registry = (base or default())._engine.registry
    scheme = registry.canonical(scheme)
    # If modfs has no plugin for a scheme, it hands the scheme to fsspec. With a stand-in for that scheme,
    # fsspec would hand it straight back to modfs.
    if scheme not in registry.schemes():
        known = ", ".join(registry.schemes())
        hint = ". Install modfs[azure]" if scheme in ("az", "abfs", "abfss") else ""
        raise ValueError(f"modfs has no plugin of its own for {scheme!r}; it has {known}{hint}")
    others = [
        name for name in fsspec.available_protocols() if name != scheme and registry.canonical(name) == scheme
    ]
    return _subclass((scheme, *others), base, mimic)


def _subclass(names: tuple[str, ...], base: FileSystem | None, mimic: bool) -> type[ModfsFileSystem]:
    members: dict[str, Any] = {"_base": base, "__module__": __name__}
    if mimic and (known := _FOR_LIBRARIES.get(names[0])):
        return type(known.__name__, (known,), members) if base else known
    members |= {"protocol": names, "_scheme": names[0], "_mimic": mimic}
    members["root_marker"] = "/" if names[0] == LOCAL_SCHEME else ""
    return type(f"Modfs{names[0].title()}FileSystem", (ModfsFileSystem,), members)


@functools.cache
def _class_for(scheme: str, mimic: bool) -> type[ModfsFileSystem]:
    return _subclass((scheme,), None, mimic) if scheme else ModfsFileSystem


def _rebuild(
    scheme: str, filesystem: FileSystem, options: dict[str, Any], mimic: bool = False
) -> ModfsFileSystem:
    # fsspec tells its cached instances apart by the text of their options, and only a token's is unique.
    return _class_for(scheme, mimic)(filesystem=filesystem._engine.token, **options)


# Pickles refer to this function through modfs._pickles, so they stay valid if it moves.
_rebuild.__module__ = "modfs._pickles"


def __getattr__(name: str) -> type[ModfsFileSystem]:
    """Makes the class for a named remote. ``modfs run`` gives the name in hex, which has no dots."""
    if not name.startswith("for_"):
        raise AttributeError(name)
    made = globals()[name] = _stand_in_class(
        bytes.fromhex(name.removeprefix("for_")).decode(), None, mimic=True
    )
    return made
