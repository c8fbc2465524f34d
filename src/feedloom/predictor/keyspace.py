"""The names of one Predictor's Redis keys. `docs/predictor.md` describes their contents."""

from collections.abc import Sequence
from urllib.parse import quote

STORAGE_FORMAT = 1


class PredictorKeyspace:
    """All keys share one hash tag, so that a script can change any of them atomically on a cluster."""

    def __init__(self, segments: Sequence[str]) -> None:
        self.prefix = "feedloom-predictor:{" + ":".join(quote(segment, safe="") for segment in segments) + "}:"
        self.catalogue = self.prefix + "catalogue"
        self.numbers = self.prefix + "numbers"
        self.items = self.prefix + "items"
        self.matrices = self.prefix + "matrices"
        self.removals = self.prefix + "removals"
        self.lists = self.prefix + "lists"
        self.lease = self.prefix + "lease"

    def get_members_key(self, matrix: str) -> str:
        """Return the key of the hash from set id to item numbers."""
        return f"{self.prefix}members:{matrix}"

    def get_sets_key(self, matrix: str) -> str:
        """Return the key of the hash from item number to set ids."""
        return f"{self.prefix}sets:{matrix}"

    def get_degrees_key(self, matrix: str) -> str:
        """Return the key of the hash from item number to the count of sets that contain it."""
        return f"{self.prefix}degrees:{matrix}"

    def list_matrix_keys(self, matrix: str) -> list[str]:
        """Return the members, sets and degrees keys of `matrix`, in that order."""
        return [self.get_members_key(matrix), self.get_sets_key(matrix), self.get_degrees_key(matrix)]

    def list_shared_keys(self) -> list[str]:
        """Return the keys that belong to no single matrix."""
        return [self.catalogue, self.numbers, self.items, self.matrices, self.removals, self.lists, self.lease]
