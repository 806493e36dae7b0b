"""The commands ``schemes`` and ``new-plugin``."""

from __future__ import annotations

import os
import re
import sys
from importlib import resources

from modfs._cli.console import Console
from modfs._model.errors import PluginError, describe
from modfs._model.ops import Ops
from modfs._model.urls import LOCAL_SCHEME
from modfs._store.connection import SLOTS

# If a plugin lacks one of these ops, the core can derive it from the ops and traits that are listed for it.
_DERIVED_FROM = {
    "mkdir": ("list", "create"),
    "rmdir": ("list", "delete"),
    "open": ("read",),
    "walk": ("list",),
    "list_recursive": ("list",),
    "copy": ("create",),
    "rename": ("create", "delete"),
    "append": ("create", "conditional_write"),
    "delete_many": ("delete",),
}
_NOT_FEATURES = (
    "is_link",
    "real_path",
    "close",
    "after_fork",
    "versions",
    "stat_version",
    "sign",
    "caller",
    "list_buckets",
    "make_bucket",
    "remove_bucket",
)
_TEMPLATES = {"pyproject.toml": "pyproject", "{module}.py": "plugin", "test_conformance.py": "test"}


def support(ops: Ops) -> dict[str, str]:
    def state(slot: str) -> str:
        if getattr(ops, slot):
            return "native"
        needs = [
            getattr(ops, need, None) or getattr(ops.traits, need, None)
            for need in _DERIVED_FROM.get(slot, [slot])
        ]
        return "derived" if all(needs) else "missing"

    return {slot: state(slot) for slot in SLOTS if slot not in _NOT_FEATURES}


def schemes(console: Console) -> None:
    engine = console.fs._engine
    for scheme in console.fs.schemes():
        origin = engine.registry.origin(scheme)
        try:
            states = support(engine.locate("/" if scheme == LOCAL_SCHEME else f"{scheme}://any").store.ops)
        except (PluginError, ValueError, OSError) as error:
            record = {"scheme": scheme, "origin": origin, "error": describe(error)}
            console.say(f"{scheme}  ({origin})  unusable: {describe(error)}", record)
            continue
        console.say(f"{scheme}  ({origin})", {"scheme": scheme, "origin": origin, "ops": states})
        if console.args.json:
            continue
        for kind in ("native", "derived", "missing"):
            print(
                f"  {kind + ':':9}{' '.join(slot for slot, state in states.items() if state == kind) or '-'}"
            )


def new_plugin(console: Console) -> None:
    scheme = console.args.name
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", scheme):
        raise ValueError(
            f"a plugin's name is its scheme: lower-case letters, digits and hyphens, not {scheme!r}"
        )
    if scheme in (*console.fs.schemes(), "plugins", "conformance"):
        raise ValueError(f"the name {scheme!r} is taken")
    folder, module = console.args.folder or f"modfs-{scheme}", "modfs_" + scheme.replace("-", "_")
    os.makedirs(folder, exist_ok=True)
    if os.listdir(folder):
        raise FileExistsError(f"{folder} is not empty")
    for name, template in _TEMPLATES.items():
        text = (resources.files("modfs._cli") / "templates" / f"{template}.txt").read_text("utf-8")
        text = text.replace("{scheme}", scheme).replace("{module}", module)
        console.fs.write_text(os.path.join(folder, name.format(module=module)), text)
    console.say(f"wrote {folder}", {"folder": folder, "scheme": scheme})
    if not console.args.json:
        print(
            f"next: pip install -e {os.path.join('.', folder)} && modfs conformance {scheme}://scratch",
            file=sys.stderr,
        )
