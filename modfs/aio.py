"""The functions of ``modfs`` for asyncio, on the same default instance and its caches."""

from modfs._api.awaitable import Aio as _Aio
from modfs._api.default import default as _default

__all__ = [
    "copy", "copytree", "exists", "glob", "glob_escape", "invalidate", "isdir", "isfile", "listdir",
    "local_path", "makedirs", "memory_map", "mkdir", "open", "read_bytes", "read_many", "read_ranges",
    "read_text", "register", "remove", "rename", "rmdir", "rmtree", "scandir", "schemes", "signed_url",
    "stat", "stats", "sync", "versions", "walk", "write_bytes", "write_text",
]  # fmt: skip

_aio = _Aio(_default)
copy = _aio.copy
copytree = _aio.copytree
exists = _aio.exists
glob = _aio.glob
glob_escape = _aio.glob_escape
invalidate = _aio.invalidate
isdir = _aio.isdir
isfile = _aio.isfile
listdir = _aio.listdir
local_path = _aio.local_path
makedirs = _aio.makedirs
memory_map = _aio.memory_map
mkdir = _aio.mkdir
open = _aio.open
read_bytes = _aio.read_bytes
read_many = _aio.read_many
read_ranges = _aio.read_ranges
read_text = _aio.read_text
register = _aio.register
remove = _aio.remove
rename = _aio.rename
rmdir = _aio.rmdir
rmtree = _aio.rmtree
scandir = _aio.scandir
schemes = _aio.schemes
signed_url = _aio.signed_url
stat = _aio.stat
stats = _aio.stats
sync = _aio.sync
versions = _aio.versions
walk = _aio.walk
write_bytes = _aio.write_bytes
write_text = _aio.write_text
