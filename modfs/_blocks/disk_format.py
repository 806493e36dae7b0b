"""The layout of a segment file, which docs/disk-cache.md describes. Any change needs a new ``FORMAT``."""

from __future__ import annotations

import os
import struct

FORMAT = "modfs-v1"
# A link or a pipe that somebody has put in a segment's place must neither be followed nor block us.
OPEN_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK

BLOCK = 64 << 10
SLOTS = 64
SEGMENT = SLOTS * BLOCK

MAGIC = b"modfs\0v1"
# A segment starts with a tag: the magic, then a SHA-256 of the object's identity, version and size.
TAG_SIZE = len(MAGIC) + 32
# A slot holds its block's offset in the segment file, and the block's checksum. An empty slot's offset is 0.
SLOT = struct.Struct("<QQ")
TABLE = struct.Struct(f"<{2 * SLOTS}Q")
HEADER_SIZE = TAG_SIZE + TABLE.size


def stored_blocks(path: str) -> int:
    """Returns a bit for each slot of the segment that is in use."""
    try:
        descriptor = os.open(path, OPEN_FLAGS)
    except FileNotFoundError:
        return 0
    try:
        table = os.pread(descriptor, TABLE.size, TAG_SIZE).ljust(TABLE.size, b"\0")
    finally:
        os.close(descriptor)
    return sum(1 << slot for slot, offset in enumerate(TABLE.unpack(table)[::2]) if offset)
