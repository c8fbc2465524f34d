"""The basket index as a live artifact."""

from typing import ClassVar

from feedloom.builder.artifact import Artifact, ArtifactName
from feedloom.index.basket_replica import BasketReplica
from feedloom.storage.keys import Keyspace

BASKETS = "baskets"


class BasketArtifact(Artifact):
    """Its value is a `BasketIndex` of every basket that was written before the request."""

    built_in: ClassVar[bool] = True
    is_live: ClassVar[bool] = True

    name: ArtifactName = BASKETS

    def create_live_replica(self, keys: Keyspace) -> BasketReplica:
        return BasketReplica(keys)
