"""Write a validated `Log` to an engine."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any, Protocol

from feedloom.ingest.dataset import ITEM_BATCH_SIZE, Log
from feedloom.ingest.options import Progress, ignore_progress
from feedloom.records import Event, Item

WRITE_BATCH_SIZE = 200_000


class RecordWriter(Protocol):
    """The methods of `Engine` that `load` calls."""

    def add_items(self, items: Iterable[Item], /) -> object: ...

    def follow_many(self, pairs: Iterable[tuple[str, str]], /) -> object: ...

    def add_baskets(self, baskets: Mapping[str, list[str]], /) -> object: ...

    def record(self, events: Iterable[Event], /) -> object: ...


def load(
    log: Log,
    engine: RecordWriter,
    *,
    after: float | None = None,
    until: float | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Write the records of `log` whose time is in (after, until] to `engine`. Call `engine.build()` afterwards.

    Every write is idempotent, so an interrupted load can be repeated.
    """
    readers: dict[str, Callable[..., Iterator[Any]]] = {
        "items": log.items,
        "follows": log.follows,
        "baskets": log.baskets,
        "events": partial(log.events, by_user=True),  # a write costs far more per user than per event
    }
    writers: dict[str, Callable[[Sequence[Any]], object]] = {
        "items": engine.add_items,
        "follows": lambda batch: engine.follow_many((follow.user, follow.author) for follow in batch),
        "baskets": lambda batch: engine.add_baskets({basket.id: basket.items for basket in batch}),
        "events": engine.record,
    }
    for kind in log.counts:
        stage = f"Writing {kind}"
        written_count = 0
        total_count = log.count(kind, after=after, until=until)
        progress(stage, written_count, total_count)
        batch_size = ITEM_BATCH_SIZE if kind == "items" else WRITE_BATCH_SIZE
        for batch in batched(readers[kind](after=after, until=until), batch_size):
            writers[kind](batch)
            written_count += len(batch)
            progress(stage, written_count, total_count)
