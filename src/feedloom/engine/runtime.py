"""The dependencies of a call. A reload replaces them atomically, so a call never sees two configurations."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from feedloom.engine.compiled_config import CompiledConfig
from feedloom.engine.deployment_follower import DeploymentFollower
from feedloom.index.replica import Replica
from feedloom.records import MAX_TIMESTAMP, parse_seconds
from feedloom.storage.baskets import BasketStore
from feedloom.storage.catalogue import CatalogueStore
from feedloom.storage.feedback import FeedbackStore
from feedloom.storage.keyed_queue import KeyedQueue
from feedloom.storage.keys import Keyspace, UserDigest
from feedloom.storage.steps import Command


@dataclass(frozen=True)
class Runtime:
    keys: Keyspace
    items: CatalogueStore
    compiled_config: CompiledConfig
    replica: Replica
    clock: Callable[[], float]
    feedback: FeedbackStore
    follower: DeploymentFollower
    # The commands that store pages whose requests had nothing else to commit. The next request sends them.
    pending_pages: deque[tuple[UserDigest, Command]] = field(default_factory=deque)
    page_queue: KeyedQueue = field(default_factory=KeyedQueue)  # by user, for the requests that commit

    @property
    def baskets(self) -> BasketStore:
        return BasketStore(self.keys)

    def now(self) -> float:
        """Return the clock's time in Unix seconds, validated."""
        now = self.clock()
        return now if type(now) is float and 0 <= now <= MAX_TIMESTAMP else parse_seconds(now, "the engine's clock")
