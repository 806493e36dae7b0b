"""Settings, from arguments, MODFS_ variables or the config file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from modfs._imports import import_module
from modfs._model.tuning import GIB, KIB, MIB
from modfs._model.urls import LOCAL_SCHEME, SCHEME, redact

Prefetch = bool | Literal["sequential"]
Options = Mapping[str, Mapping[str, Any]]

#: `modfs run -o` hands its options to the job's processes in this variable, as JSON.
RUN_OPTIONS = "MODFS_RUN_OPTIONS"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.ASCII)
_SWITCHES: dict[str, Prefetch] = {
    **dict.fromkeys(("true", "1", "on", "yes"), True),
    **dict.fromkeys(("false", "0", "off", "no"), False),
    "sequential": "sequential",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    cache_bytes: int = 256 * MIB
    block_size: int = 64 * KIB
    prefetch: Prefetch = True
    metadata_ttl: float = 0.0
    timeout: float = 30.0
    disk_cache: str | None = None
    disk_cache_bytes: int = 10 * GIB
    options: Options = field(default_factory=dict, repr=False)
    # The fields below have plain defaults, which live on the class, so a pickle that lacks them still works.
    file: str | None = field(default=None, repr=False)
    #: These options come from the config file.
    filed_options: Options | None = field(default=None, repr=False)
    #: These options come from the flags of each `modfs run` that this process is under, outermost first.
    run_options: tuple[Options, ...] = field(default=(), repr=False)
    #: These options come from fsspec's storage_options, or from -o on the command line.
    call_options: Options | None = field(default=None, repr=False)
    #: This maps the name of each remote to its scheme.
    remotes: Mapping[str, str] | None = field(default=None, repr=False)


Settings.__module__ = "modfs._pickles"


def _size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip().lower())
    if not match:
        raise ValueError("a number of bytes, such as 1048576, '512mb' or '1GiB'")
    number, unit, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** ("kmgt".index(unit) + 1 if unit else 0))


def _block_size(value: object) -> int:
    if not 0 < (size := _size(value)) <= GIB:
        raise ValueError("between 1 byte and 1 GiB")
    return size


def _seconds(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:  # Unlike ``seconds < 0``, this also refuses NaN.
        raise ValueError("a number of seconds, 0 or more")
    return seconds


def _timeout(value: object) -> float:
    if not 0 < (seconds := _seconds(value)) <= 86_400:
        raise ValueError("more than 0 seconds and at most a day")
    return seconds


def _prefetch(value: object) -> Prefetch:
    if (text := str(value).strip().lower()) not in _SWITCHES:
        raise ValueError("true, false or 'sequential'")
    return _SWITCHES[text]


def _folder(value: object) -> str | None:
    if not isinstance(value, str | os.PathLike) or "://" in os.fspath(value):
        raise ValueError("the path of a local folder")
    return os.path.abspath(os.path.expanduser(value)) if value else None


_PARSERS: dict[str, Callable[[object], Any]] = {
    "cache_bytes": _size,
    "block_size": _block_size,
    "prefetch": _prefetch,
    "metadata_ttl": _seconds,
    "timeout": _timeout,
    "disk_cache": _folder,
    "disk_cache_bytes": _size,
}
SCALAR_NAMES = frozenset(_PARSERS)


def _parsed(name: str, source: str, value: object) -> Any:
    try:
        return _PARSERS[name](value)
    except ValueError as expected:
        raise ValueError(f"{source} must be {expected}, not {value!r}") from None


def variable(name: str) -> str:
    return f"MODFS_{name.upper()}"


def read_file() -> tuple[str | None, dict[str, Any]]:
    """Returns the config file's path, and what it sets."""
    if not (path := os.environ.get("MODFS_CONFIG")):
        path = os.path.join(
            os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "modfs/config.toml"
        )
        if not os.path.lexists(path):
            return None, {}
    path = os.path.abspath(os.path.expanduser(path))
    try:
        import_module("encodings.utf_8_sig")
        with open(path, encoding="utf-8-sig") as file:
            values: dict[str, Any] = import_module("tomllib").loads(file.read())
        if unknown := sorted(values.keys() - {*_PARSERS, "options", "remotes"}):
            raise ValueError(
                f"unknown key {unknown[0]!r}; there are {', '.join(_PARSERS)}, options and remotes"
            )
        if isinstance(folder := values.get("disk_cache"), str) and folder and "://" not in folder:
            values["disk_cache"] = os.path.join(os.path.dirname(path), os.path.expanduser(folder))
        options = _options(values.pop("options", {}))
        for key in options:
            check_prefix(key)
        remotes = _remotes(values.pop("remotes", {}))
        for name, table in remotes.items():
            own = {key: value for key, value in table.items() if key != "scheme"}
            options = {**options, f"{name}://": own | dict(options.get(f"{name}://", {}))}
        settings = {name: _parsed(name, name, value) for name, value in values.items()}
        schemes = {name: table["scheme"].lower() for name, table in remotes.items()}
        return path, settings | {"options": options, "remotes": schemes}
    except OSError as error:
        raise ValueError(f"cannot read the config file {path}: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _remotes(tables: object) -> dict[str, dict[str, Any]]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError("each remote is a table of its own, as in [remotes.lab]")
    for name, table in tables.items():
        if not SCHEME.fullmatch(name) or not name.islower():
            raise ValueError(f"[remotes.{name}] needs a name of lower-case letters, digits and '-'")
        if not isinstance(table.get("scheme"), str):
            raise ValueError(f'[remotes.{name}] needs a scheme, as in scheme = "s3"')
        if table["scheme"].lower() in (*tables, LOCAL_SCHEME, "local"):
            raise ValueError(f"the scheme of [remotes.{name}] cannot be a remote, or the local disk")
    return tables


def check_prefix(key: str) -> None:
    """Refuses a prefix that no URL could ever match."""
    scheme, _, path = key.partition("://")
    first = path.partition("/")[0]
    if "*" in path:
        fault = "is a prefix, and takes no pattern"
    elif scheme == LOCAL_SCHEME and first:
        fault = "needs an absolute path, as in 'file:///data'"
    elif path and not first and scheme in ("s3", "gs", "az", "abfs", "abfss", "http", "https"):
        fault = "has a slash too many after its scheme"
    elif path != path.strip() or " " in first or "://" in path:
        fault = "has a space or a second scheme, so it matches no URL"
    else:
        return
    raise ValueError(f"the options key {redact(key)!r} {fault}")


def load(options: Options | None, **given: object) -> Settings:
    path, values = read_file()
    for name in _PARSERS:
        if given.get(name) is None and (text := os.environ.get(variable(name))):
            values[name] = _parsed(name, variable(name), text)
        elif given.get(name) is not None:
            values[name] = _parsed(name, name, given[name])
    from_file = values.pop("options", None)
    if text := os.environ.get(RUN_OPTIONS):
        values["run_options"] = tuple(import_module("json").loads(text))
    return Settings(
        file=path, filed_options=from_file, options=_options({} if options is None else options), **values
    )


def for_call(base: Settings, options: Options, given: Mapping[str, object]) -> Settings:
    """Adds a call's own settings and options, which override all others."""
    values = {name: _parsed(name, name, value) for name, value in given.items() if value is not None}
    tables = dict(base.call_options or {})
    for key, table in _options(options).items():
        tables[key] = {**tables.get(key, {}), **table}
    return replace(base, **values, call_options=tables)


def for_prefix(base: Settings, options: Mapping[str, Any]) -> Settings:
    """Returns the settings under a scheme or a prefix, whose options may have a ``metadata_ttl``."""
    if (ttl := options.get("metadata_ttl")) is None:
        return base
    return replace(base, metadata_ttl=_parsed("metadata_ttl", "the option metadata_ttl", ttl))


def _options(options: Options) -> Options:
    """Turns each key into a URL prefix: 'gs' becomes 'gs://'."""
    if not isinstance(options, Mapping):
        raise TypeError("options must map a scheme or a URL prefix to a dict of that plugin's options")
    result: dict[str, dict[str, Any]] = {}
    for key, values in options.items():
        scheme, _, path = str(key).partition("://")
        if not SCHEME.fullmatch(scheme):
            raise ValueError(f"the options key {redact(str(key))!r} is neither a scheme nor a URL prefix")
        if not isinstance(values, Mapping):
            raise TypeError(f"options[{redact(key)!r}] must be a dict, or a table, of that plugin's options")
        result.setdefault(f"{scheme.lower()}://{path.removesuffix('/')}", {}).update(values)
    return result
