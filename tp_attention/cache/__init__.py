"""`ShardedCache`, and the use of everybody else's caches."""

from .sharded import ShardedCache

__all__ = ["ShardedCache"]
