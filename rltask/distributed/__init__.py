"""Collection and sharded replay on Ray, which is imported only when one of these is made."""

from rltask.distributed.collector import RayCollector
from rltask.distributed.shards import ShardLost
from rltask.distributed.store import ShardedStore
from rltask.values import pickling

__all__ = ["RayCollector", "ShardLost", "ShardedStore"]
pickling.publish(globals())
