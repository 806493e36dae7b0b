# This file is generated from modfs/_api/operations.py. CONTRIBUTING.md says how.

from modfs._api.filesystem import FileSystem

_instance: FileSystem
copy = _instance.copy
copytree = _instance.copytree
exists = _instance.exists
glob = _instance.glob
glob_escape = _instance.glob_escape
invalidate = _instance.invalidate
isdir = _instance.isdir
isfile = _instance.isfile
listdir = _instance.listdir
local_path = _instance.local_path
makedirs = _instance.makedirs
memory_map = _instance.memory_map
mkdir = _instance.mkdir
open = _instance.open
read_bytes = _instance.read_bytes
read_many = _instance.read_many
read_ranges = _instance.read_ranges
read_text = _instance.read_text
register = _instance.register
remove = _instance.remove
rename = _instance.rename
rmdir = _instance.rmdir
rmtree = _instance.rmtree
scandir = _instance.scandir
schemes = _instance.schemes
signed_url = _instance.signed_url
stat = _instance.stat
stats = _instance.stats
sync = _instance.sync
versions = _instance.versions
walk = _instance.walk
write_bytes = _instance.write_bytes
write_text = _instance.write_text
