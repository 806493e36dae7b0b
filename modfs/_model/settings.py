"""Settings, from arguments or from MODFS_ variables."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from modfs._model.tuning import GIB, KIB, MIB
from modfs._model.urls import SCHEME, redact

Prefetch = bool | Literal["sequential"]
Options = Mapping[str, Mapping[str, Any]]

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
    metadata_ttl: float = 5.0
    timeout: float = 30.0
    disk_cache: str | None = None
    disk_cache_bytes: int = 10 * GIB
    options: Options = field(default_factory=dict, repr=False)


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
    if not seconds >= 0:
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


def load(options: Options | None, **given: object) -> Settings:
    values = {}
    for name, parse in _PARSERS.items():
        source, value = name, given.get(name)
        if value is None:
            source = f"MODFS_{name.upper()}"
            value = os.environ.get(source) or None
        if value is not None:
            try:
                values[name] = parse(value)
            except ValueError as expected:
                raise ValueError(f"{source} must be {expected}, not {value!r}") from None
    return Settings(**values, options=_options({} if options is None else options))


def _options(options: Options) -> Options:
    """Turns each key into a URL prefix: 'gs' becomes 'gs://'."""
    if not isinstance(options, Mapping):
        raise TypeError("options must map a scheme or a URL prefix to a dict of that plugin's options")
    result = {}
    for key, values in options.items():
        scheme, _, path = str(key).partition("://")
        if not SCHEME.fullmatch(scheme):
            raise ValueError(f"the options key {redact(str(key))!r} is neither a scheme nor a URL prefix")
        if not isinstance(values, Mapping):
            raise TypeError(f"options[{redact(key)!r}] must be a dict, as in options={{'gs': {{...}}}}")
        result[f"{scheme.lower()}://{path.removesuffix('/')}"] = dict(values)
    return result
