"""Makes the classes of s3fs, gcsfs and adlfs lead to modfs's stand-ins, for as long as fsspec's table does.

Some libraries make those classes by name, and others test for them with ``isinstance``. Both go through the
metaclass that fsspec gives every file system, so that is where ``install`` steps in. It therefore makes no
difference whether a real library is imported before or after, or at all.

``modfs run`` imports this module into every process that imports fsspec, so it imports nothing else.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import fsspec

_SCHEMES = {
    ("s3fs.core", "S3FileSystem"): "s3",
    ("gcsfs.core", "GCSFileSystem"): "gs",
    ("gcsfs.extended_gcsfs", "ExtendedGcsFileSystem"): "gs",
    ("adlfs.spec", "AzureBlobFileSystem"): "az",
}
_PROTOCOLS = {
    "S3FileSystem": ("s3", "s3a"),
    "GCSFileSystem": ("gs", "gcs"),
    "AzureBlobFileSystem": ("az", "abfs", "abfss"),
}
_METACLASS: Any = type(fsspec.AbstractFileSystem)
#: This makes an instance of any file system class, as fsspec would have without modfs.
instantiate = _METACLASS.__call__


def _scheme_of(cls: type) -> str | None:
    """Returns the scheme of a real library's own class. A user's subclass has none, and so stays real."""
    return _SCHEMES.get((cls.__module__, cls.__name__))


def _stand_in_for(cls: type) -> Any:
    if scheme := _scheme_of(cls):
        registered = fsspec.get_filesystem_class(scheme)
        if getattr(registered, "_passes_for", None) == scheme:
            return registered
    return None


def _call(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (stand_in := _stand_in_for(cls)) is None:
        for stand_in in filter(None, map(_stand_in_for, cls.__mro__)):
            stand_in._admit_subclass(cls, kwargs)
        return instantiate(cls, *args, **kwargs)
    return stand_in(*args, **(kwargs if cls.cachable else {**kwargs, "skip_instance_cache": True}))


def _is_subclass(cls: type, other: type) -> bool:
    if type.__subclasscheck__(cls, other):
        return True
    return (scheme := _scheme_of(cls)) is not None and getattr(other, "_passes_for", None) == scheme


def _is_instance(cls: type, instance: object) -> bool:
    return type.__instancecheck__(cls, instance) or _is_subclass(cls, type(instance))


@functools.cache
def install() -> None:
    clear = fsspec.AbstractFileSystem.clear_instance_cache.__func__
    latest = fsspec.AbstractFileSystem.current.__func__

    def clear_both(cls: type) -> None:
        clear(cls)
        if stand_in := _stand_in_for(cls):
            clear(stand_in)

    def current(cls: type) -> Any:
        return latest(_stand_in_for(cls) or cls)

    fsspec.AbstractFileSystem.current = classmethod(current)
    _METACLASS.__call__ = _call
    _METACLASS.__subclasscheck__, _METACLASS.__instancecheck__ = _is_subclass, _is_instance
    fsspec.AbstractFileSystem.clear_instance_cache = classmethod(clear_both)


def register_for_run() -> None:
    """Registers the stand-ins by their names, so that modfs itself loads only once one of them is used."""
    remotes = {
        f"for_{name.encode().hex()}": (name,) for name in os.environ.get("MODFS_RUN_REMOTES", "").split()
    }
    for name, protocols in {**_PROTOCOLS, **remotes}.items():
        for protocol in protocols:
            fsspec.register_implementation(protocol, f"modfs._integrations.stand_ins.{name}", clobber=True)
    install()
