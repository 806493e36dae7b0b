"""The two caches, usable on their own."""

from modfs.cache._block_cache import BlockCache
from modfs.cache._expiring import ExpiringLRUCache

__all__ = ["BlockCache", "ExpiringLRUCache"]
