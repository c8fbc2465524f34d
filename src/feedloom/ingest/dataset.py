"""The validated dataset, `Log`, which streams its records from the temporary database."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, starmap
from typing import Any, NamedTuple, Self

import duckdb
import numpy as np
from numpy.typing import NDArray

from feedloom.records import Attributes, Event, Item

UNDATED_EVENT_TIME = 0  # a constant, so that importing an undated event is idempotent
FETCH_BATCH_SIZE = 20_000
ITEM_BATCH_SIZE = 4096  # an item may have a long text or embedding

_RECORD_RELATIONS = {
    "items": "(SELECT *, created AS time FROM items)",
    "follows": '(SELECT "user", author, min(time) AS time FROM follows GROUP BY ALL)',
    "baskets": "(SELECT basket, max(time) AS time FROM baskets GROUP BY ALL)",
    "events": "events",
}


class Follow(NamedTuple):
    user: str
    author: str
    time: float | None


class Basket(NamedTuple):
    """An order or a cart. `time` is the latest time of its rows."""

    id: str
    items: list[str]
    time: float | None


@dataclass(frozen=True)
class EventColumns:
    """Distinct events, in the order of `Log.events`. The user of event i is `users[user[i]]`; the lists are sorted."""

    time: NDArray[np.float64]
    user: NDArray[np.int32]
    item: NDArray[np.int32]
    type: NDArray[np.int32]
    value: NDArray[np.float64]  # NaN for none
    users: list[str]
    items: list[str]
    types: list[str]

    def __len__(self) -> int:
        return len(self.time)


class Log:
    """The validated records that `read` returns.

    Records stream in bounded memory, undated ones first, then by time and id, whatever the order of the input's rows.
    `after` and `until` select the times in (after, until]; undated records are selected only if `after` is None, so
    consecutive windows contain each record once.
    """

    def __init__(
        self,
        db: duckdb.DuckDBPyConnection,
        resources: ExitStack,
        kinds: Sequence[str],
        attributes: Sequence[str],
        skipped: int,
        notes: list[str],
    ) -> None:
        self._db = db
        self._resources = resources
        self._attribute_names = list(dict.fromkeys(attributes))
        totals = {
            kind: db.execute(
                f"SELECT count(*), count(time), max(time) / 1e3 FROM {_RECORD_RELATIONS[kind]}"
            ).fetchall()[0]
            for kind in kinds
        }
        self.counts: dict[str, int] = {kind: row_count for kind, (row_count, _, _) in totals.items()}
        """The number of records of each kind that was given."""
        self.undated: dict[str, int] = {
            kind: row_count - dated_count
            for kind, (row_count, dated_count, _) in totals.items()
            if row_count > dated_count
        }
        """The number of records with no time, for each kind that has any."""
        self.last_moment: float | None = max((last for *_, last in totals.values() if last is not None), default=None)
        """The latest time of any record, in Unix seconds."""
        self.skipped = skipped
        """The number of invalid rows that were skipped."""
        self.notes = notes
        """Messages for the user about skipped rows, unused columns and unexpected data."""
        self.user_attributes: Mapping[Any, Mapping[str, Any]] = {}
        """Users' attributes by user id. Assign it to give them to `replay` and `fit`."""
        self.item_attributes: Mapping[str, Attributes] = {}
        """Attributes by item id, which replace those that were read."""
        self.request_attributes: Callable[[str | None, float], Mapping[str, Any] | None] | None = None
        """Assign a function from a user and Unix seconds to the `request_attributes` of that replayed request."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the database and delete its temporary files."""
        self._resources.close()

    def count(self, kind: str, *, after: float | None = None, until: float | None = None) -> int:
        """Return the number of records of `kind` in the window."""
        query = f"SELECT count(*) FROM {_RECORD_RELATIONS[kind]} WHERE {_build_time_filter(after, until)}"
        return int(next(self._stream_rows(query))[0])

    def items(self, *, after: float | None = None, until: float | None = None) -> Iterator[Item]:
        """Yield the items that were created in the window."""
        query = f"""SELECT item, author, created / 1e3, lat, lon, coalesce(tags, []), quality, title, expires / 1e3,
                           attributes, original, text, embedding
                    FROM {_RECORD_RELATIONS["items"]} WHERE {_build_time_filter(after, until)}
                    ORDER BY time NULLS FIRST, item"""
        for row in self._stream_rows(query, ITEM_BATCH_SIZE):
            item = Item(*row)
            if row[9] is not None:
                pairs = zip(self._attribute_names, row[9], strict=True)
                item.attributes = {name: values if len(values) > 1 else values[0] for name, values in pairs if values}
            item.attributes = self.item_attributes.get(row[0], item.attributes)
            yield item

    def follows(self, *, after: float | None = None, until: float | None = None) -> Iterator[Follow]:
        """Yield the distinct follows whose earliest time is in the window."""
        query = f"""SELECT "user", author, time / 1e3 FROM {_RECORD_RELATIONS["follows"]}
                    WHERE {_build_time_filter(after, until)} ORDER BY 3 NULLS FIRST, 1, 2"""
        return starmap(Follow, self._stream_rows(query))

    def baskets(self, *, after: float | None = None, until: float | None = None) -> Iterator[Basket]:
        """Yield the baskets in the window, each with its distinct items sorted."""
        query = f"""SELECT DISTINCT time / 1e3, basket, item
                    FROM (SELECT basket, item FROM baskets) JOIN {_RECORD_RELATIONS["baskets"]} USING (basket)
                    WHERE {_build_time_filter(after, until)} ORDER BY 1 NULLS FIRST, 2, 3"""
        for (time, basket), rows in groupby(self._stream_rows(query), key=lambda row: row[:2]):
            yield Basket(id=basket, items=[item for _, _, item in rows], time=time)

    def events(
        self, *, after: float | None = None, until: float | None = None, by_user: bool = False
    ) -> Iterator[Event]:
        """Yield the events in the window, duplicates included. `by_user` sorts by user first."""
        query = f"""SELECT "user", item, type, coalesce(time, {UNDATED_EVENT_TIME}) / 1e3, value FROM events
                    WHERE {_build_time_filter(after, until)} ORDER BY {"1, 4" if by_user else "4, 1"}, 2, 3, 5"""
        return starmap(Event, self._stream_rows(query))

    def event_columns(self) -> EventColumns:
        """Return all distinct events as arrays in time order, which take 28 bytes per event.

        A user's simultaneous events, such as the lines of an order, are in a pseudo-random order. In the order of
        their ids, each would predict the next, because related products have adjacent ids.
        """
        with self._db.cursor() as db:
            ids = {}
            for field in ("user", "item", "type"):
                db.execute(f"""CREATE TEMP TABLE {field}_codes AS
                               SELECT "{field}", (row_number() OVER (ORDER BY "{field}") - 1)::INT AS code
                               FROM (SELECT DISTINCT "{field}" FROM events)""")
                ids[field] = [value for value, _ in db.execute(f"FROM {field}_codes ORDER BY code").fetchall()]
            arrays = db.execute(f"""
                SELECT coalesce(time, {UNDATED_EVENT_TIME}) / 1e3 AS t, u.code AS u, i.code AS i, k.code AS k,
                       coalesce(max(value), 'NaN'::DOUBLE) AS v
                FROM events JOIN user_codes u USING ("user") JOIN item_codes i USING (item)
                            JOIN type_codes k USING (type)
                GROUP BY 1, 2, 3, 4, "user", item
                ORDER BY 1, 2, hash(hash(t, "user", item)), 3, 4""").fetchnumpy()
        time, user, item, event_type, value = map(np.asarray, arrays.values())
        return EventColumns(
            time=time,
            user=user,
            item=item,
            type=event_type,
            value=value,
            users=ids["user"],
            items=ids["item"],
            types=ids["type"],
        )

    def _stream_rows(self, query: str, batch_size: int = FETCH_BATCH_SIZE) -> Iterator[tuple[Any, ...]]:
        with self._db.cursor() as cursor:  # a separate cursor, so that streams can be interleaved
            cursor.execute(query)
            while rows := cursor.fetchmany(batch_size):
                yield from rows


def _build_time_filter(after: float | None, until: float | None) -> str:
    """Return a SQL condition that selects the times in (after, until], in Unix seconds."""
    start = "true" if after is None else f"time / 1e3 > '{float(after)!r}'::DOUBLE"
    end = "true" if until is None else f"coalesce(time / 1e3 <= '{float(until)!r}'::DOUBLE, true)"
    return f"{start} AND {end}"
