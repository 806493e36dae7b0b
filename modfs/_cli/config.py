"""Shows the settings and options in force, and where each came from."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from modfs._api.options import Source
from modfs._cli.console import Console
from modfs._model import settings
from modfs._model.urls import LOCAL_SCHEME, redact

_SECRET = re.compile(
    r"(?i)secret|token|pass|pwd|credential|connection_string|header|auth|login|cookie|sig|sas|key"
)
_HOLDS_A_SECRET = re.compile(r"(?i)(key|secret|token|password|pwd|sig|signature)=")
_HARMLESS = ("key_file", "kms_key")


def shown(name: str, value: Any) -> Any:
    """Returns a value for display, with anything that may be a secret masked."""
    if _SECRET.search(name) and name not in _HARMLESS and not isinstance(value, bool):
        return "***"
    if isinstance(value, Mapping):
        return {key: shown(key, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [shown(name, inner) for inner in value]
    if not isinstance(value, str):
        return value
    return "***" if _HOLDS_A_SECRET.search(value := redact(value)) else value


def _values(console: Console) -> Iterator[tuple[str, Any, str]]:
    engine = console.fs._engine
    engine.check_schemes_in_file()
    in_force, from_file = engine.settings, settings.read_file()[1]
    for name in sorted(settings.SCALAR_NAMES):
        sources = {
            "the command line": getattr(console.args, name, None) is not None,
            settings.variable(name): os.environ.get(settings.variable(name)),
            str(in_force.file): name in from_file,
            "the default": True,
        }
        yield name, getattr(in_force, name), next(source for source, has_it in sources.items() if has_it)
    for name, scheme in engine.registry.remotes.items():
        yield f"remotes.{name}.scheme", scheme, str(in_force.file)
    for key in dict.fromkeys(table.key for table in engine.tables):
        scheme, _, prefix = key.partition("://")
        tables, options = engine.options_for(key)
        # Locating a URL opens its store, which raises if these options are invalid.
        if engine.registry.canonical(scheme) in engine.registry.schemes():
            engine.locate(key if prefix else key + ("/" if scheme == LOCAL_SCHEME else "any"))
        for name, value in options.items():
            setters = [table for table in tables if name in table.values]
            # An option that no table sets is not shown. It was derived, like the endpoint of a connection
            # string.
            if setters:
                source = str(in_force.file) if setters[-1].source == Source.FILE else "the command line"
                yield f'options."{redact(key)}".{name}', shown(name, value), source


def run(console: Console) -> None:
    for name, value, source in _values(console):
        text = json.dumps("inf" if value == math.inf else value, default=str)
        console.say(
            f"{f'{name} = {text}':56}  # from {source}",
            {"name": name, "value": json.loads(text), "source": source},
        )
