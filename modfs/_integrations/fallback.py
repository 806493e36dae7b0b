"""Leaves to s3fs, gcsfs or adlfs whatever modfs lacks, so that a job which works with them goes on working.

An option that modfs lacks gives the job the real class. An argument sends that one call to the real library,
and so does a method or an attribute. The library is imported only then. If it is not installed, the error
names what was asked for, so a request for encryption is never dropped.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import fsspec

from modfs._imports import import_module
from modfs._integrations import real_classes, storage_options
from modfs._integrations.fsspec import ModfsFileSystem
from modfs._integrations.fsspec_base import AdapterType
from modfs._integrations.real_options import real_options
from modfs._integrations.storage_options import LackingError
from modfs._runtime import report

# These calls take arguments that modfs may lack. Each raises LackingError before it changes anything.
_WITH_ARGUMENTS = (
    "_open", "cat", "cat_file", "copy", "cp_file", "exists", "get", "get_file", "info", "ls", "mkdir", "mv",
    "pipe_file", "put", "put_file", "rm", "rm_file", "sign", "touch", "url",
)  # fmt: skip


class Library(NamedTuple):
    module: str
    class_name: str
    #: These options may be given by position.
    positional: tuple[str, ...]
    #: The real class shows these options as attributes, and these are their defaults.
    attributes: Mapping[str, Any]
    #: The real class has these members too. They are listed so that ``hasattr`` need not import the library.
    members: frozenset[str]

    @property
    def is_installed(self) -> bool:
        return self.module in sys.modules or importlib.util.find_spec(self.module) is not None

    def real_class(self, lack: str, error: type[Exception] = ValueError) -> Any:
        if not self.is_installed:
            raise error(f"{lack}; install {self.module}, to which modfs then leaves it")
        report.note_left_out(f"{self.module}: {lack}")
        return getattr(import_module(self.module), self.class_name)


class _StandInType(AdapterType):
    _library: Library
    _scheme: str
    _base: Any
    _passes_for: str | None

    def __new__(mcs, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        """A user's subclass may override what only the real class calls, so it derives from that instead."""
        ours = [base for base in bases if isinstance(base, _StandInType)]
        if (
            not ours
            or members.get("__module__", "").startswith("modfs.")
            or not ours[0]._library.is_installed
        ):
            return super().__new__(mcs, name, bases, members)
        real = ours[0]._library.real_class(f"modfs cannot be the base of the class {name}")
        return type(real)(name, tuple(real if base in ours else base for base in bases), members)

    def __call__(cls, /, *args: Any, **options: Any) -> Any:
        library = cls._library
        named = dict(zip(library.positional, args, strict=False)) | options
        try:
            if len(args) > len(library.positional):
                raise LackingError(f"modfs takes only {', '.join(library.positional)} by position")
            storage_options.check(cls._scheme, fsspec.config.apply_config(cls, named))
        except LackingError as lack:
            real_class = library.real_class(str(lack))
            named = real_options(cls._scheme, cls._base, fsspec.config.apply_config(cls, named), str(lack))
            first = [named.pop(name) for name in library.positional[: len(args)]]
            return real_classes.instantiate(real_class, *first, *args[len(first) :], **named)
        return super().__call__(**named)

    def __instancecheck__(cls, instance: object) -> bool:
        real = (
            getattr(sys.modules.get(cls._library.module), cls._library.class_name, None)
            if cls._passes_for
            else None
        )
        return type.__instancecheck__(cls, instance) or (
            real is not None and type.__instancecheck__(real, instance)
        )


class StandIn(ModfsFileSystem, metaclass=_StandInType):
    _mimic = True
    _library: ClassVar[Library]
    _passes_for: ClassVar[str | None] = None

    def _real(self, lack: str, *, asynchronous: bool, error: type[Exception] = ValueError) -> Any:
        real_class = self._library.real_class(lack, error)
        # The real library may change files, and neither side sees what the other does to its cached listings.
        self._listings.clear()
        try:
            options = real_options(self._scheme, self._filesystem, self.storage_options | self._options, lack)
        except ValueError as refusal:
            raise error(*refusal.args) from None
        options |= {"use_listings_cache": False, "skip_instance_cache": True}
        if not asynchronous:
            options |= {"asynchronous": False, "loop": None}
        # The options change with ``configure``, and when the job sets an attribute.
        if (key := repr(options)) not in (made := self.__dict__.setdefault("_reals", {})):
            made[key] = real_classes.instantiate(real_class, **options)
        return made[key]

    @classmethod
    def _admit_subclass(cls, subclass: type, given: Mapping[str, Any]) -> None:
        """A subclass may choose an endpoint of its own, so it must not be handed the configured keys."""
        lack = f"modfs cannot be the base of the class {subclass.__name__}"
        options = real_options(cls._scheme, cls._base, given, lack)
        if added := [name for name, value in options.items() if given.get(name) != value]:
            raise ValueError(f"{lack}, so its own options must replace the configured {', '.join(added)}")

    def __getattr__(self, name: str) -> Any:
        library, options = self._library, vars(self).get("_options")
        if options is not None and name in library.attributes:
            default = library.attributes[name]
            # A dict is kept among the options, so that a job's changes to it take effect.
            return options.setdefault(name, {}) if default == {} else self.storage_options.get(name, default)
        real_class = getattr(sys.modules.get(library.module), library.class_name, None)
        is_member = name in library.members or (not name.startswith("__") and hasattr(real_class, name))
        if options is None or not is_member:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(
            self._real(f"modfs has no {name!r}", asynchronous=self.asynchronous, error=AttributeError), name
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._library.attributes:
            self._options[name], self._configured = value, {}
        super().__setattr__(name, value)

    @functools.cached_property
    def _known_buckets(self) -> set[str]:
        return set()

    def _may_have(self, bucket: str) -> bool:
        """Asks once whether a bucket exists. A caller who may not list it is surely not meant to make it."""
        with contextlib.suppress(PermissionError):
            if bucket not in self._known_buckets and not self.isdir(bucket):
                return False
        self._known_buckets.add(bucket)
        return True

    def rmdir(self, path: str) -> None:
        self._known_buckets.clear()
        super().rmdir(path)

    def open(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().open(*args, **kwargs)
        except LackingError:
            # fsspec's own method adds the text layer, the compression and the transaction to any file.
            return fsspec.AbstractFileSystem.open(self, *args, **kwargs)


def _or_real(name: str) -> Callable[..., Any]:
    @functools.wraps(ours := getattr(ModfsFileSystem, name))
    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return ours(self, *args, **kwargs)
        except LackingError as lack:
            real = self._real(str(lack), asynchronous=False)
        return getattr(real, name)(*args, **kwargs)

    return method


for _name in _WITH_ARGUMENTS:
    setattr(StandIn, _name, _or_real(_name))
