"""The two caches, usable on their own."""

from modfs._blocks.block_cache import BlockCache
from modfs._store.expiring import ExpiringLRUCache

__all__ = ["BlockCache", "ExpiringLRUCache"]
