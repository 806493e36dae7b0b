"""The names under which pickles find private things, so that those are free to move."""

import sys

_HOMES = {
    "Settings": "modfs._model.settings",
    "MismatchError": "modfs._files.verifying",
    "SyncResult": "modfs._bulk.sync",
    "Unset": "modfs._files.modes",
    "_unpickle": "modfs._api.engine",
    "_rebuild": "modfs._integrations.fsspec",
    "_share": "modfs._integrations.fsspec_files",
    "_Stat": "modfs._integrations.path",
    **dict.fromkeys(("Recipe", "Text", "_resume"), "modfs._files.readers"),
    **dict.fromkeys(("BusyError", "RefusedError"), "modfs._model.errors"),
}
# The modules that the first release's pickles name. All that they want is above, or in the ops.
_OLD_MODULES = (
    "modfs._engine", "modfs._settings", "modfs._ops", "modfs._reading", "modfs._reading.handles",
    "modfs_plugins._web", "modfs_plugins._web.replies",
)  # fmt: skip


def __getattr__(name: str) -> object:
    if name.startswith("__") or not (name in _HOMES or name[0].isupper()):
        raise AttributeError(name)
    return getattr(__import__(_HOMES.get(name, "modfs._model.ops"), fromlist=[name]), name)


for _name in _OLD_MODULES:
    vars(sys.modules.setdefault(_name, type(sys)(_name)))["__getattr__"] = __getattr__
