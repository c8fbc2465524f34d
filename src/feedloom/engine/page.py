"""The result types of `feed`."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from feedloom.records import Item
from feedloom.storage.item_records import ItemRecord


@dataclass(slots=True)
class Entry:
    """One item of a page. `sources` maps each nominator that proposed it to its raw score. `reason` is display text."""

    id: str
    score: float
    sources: dict[str, float]
    reason: str
    _record: bytes = field(default=b"", repr=False, compare=False)

    @property
    def item(self) -> Item:
        return ItemRecord.unpack(self._record).to_item() if self._record else Item(self.id)

    @property
    def title(self) -> str | None:
        return self.item.title

    @property
    def author(self) -> str | None:
        author = self.item.author
        return None if author is None else str(author)


class Stage(NamedTuple):
    name: str  # "read", "nominator:NAME", "merge", "rank", "exposure", "rerank", "fallback" or "claim"
    items: int  # the number of items that it output
    seconds: float


@dataclass(slots=True)
class Page:
    """A page of a feed. `degraded` names the components that failed. `variant` is the user's A/B test variant."""

    entries: list[Entry]
    cursor: str | None
    degraded: list[str]
    user: str | None
    surface: str
    variant: str | None
    time: float = field(compare=False)
    peek: bool = field(compare=False)
    repeated: bool = field(default=False, compare=False)  # a stored page, returned for a repeated request id
    config_version: str | None = field(default=None, compare=False)  # identifies the configuration that made the page
    request_id: str | None = field(default=None, compare=False)
    is_variant_forced: bool = field(default=False, compare=False)  # the request named the variant; reports omit it
    _trace: list[tuple[str, int, float]] = field(default_factory=list, repr=False, compare=False)
    _exposure: str = field(default="served", repr=False, compare=False)  # the surface's mode, for the page log

    @property
    def ids(self) -> list[str]:
        return [entry.id for entry in self.entries]

    @property
    def stages(self) -> list[Stage]:
        return [Stage(name, items, end - start) for (_, _, start), (name, items, end) in pairwise(self._trace)]
