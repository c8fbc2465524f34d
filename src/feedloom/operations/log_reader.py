"""Reads a namespace's items, events and impressions as a `Log`, for `fit` and `replay`."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from feedloom.config import IMPRESSION
from feedloom.engine import Engine
from feedloom.operations.archive import Archive, Row
from feedloom.operations.embedding_rows import get_embedding
from feedloom.operations.exporter import ITEM_FIELDS, export
from feedloom.operations.feedback_archive import unpack_feedback_row
from feedloom.storage.attribution import PAGE_TOLERANCE_MS, find_latest_rows
from feedloom.storage.feedback_rows import FORCED, LAYOUT_ID_MASK, TRIAL
from feedloom.storage.keys import hash_item_id, hash_user_id
from feedloom.storage.stamps import TIME_SHIFT
lazy from feedloom import ingest


def read_log(engine: Engine, surface: str = "home") -> ingest.Log:
    """Return the engine's data, with the impressions of `surface` and those that no page served. Close the result.

    It omits what suspended users did. It is read from a temporary export, so serving continues meanwhile.
    """
    engine.executor.run(engine.service.follower.update())
    compiled_config = engine.service.runtime.compiled_config
    compiled_config.get_surface(surface, None)
    event_types = compiled_config.config.model_dump(include={"events"}, exclude_none=True)
    with TemporaryDirectory(prefix="feedloom-log-") as directory:
        row_counts = export(engine, Path(directory))
        archive = Archive(directory)
        suspended = {row["user"] for row in archive.read_rows("suspensions")}
        events = (row for row in archive.read_rows("events") if row["type"] in event_types["events"])
        impressions = _iterate_impressions(archive, surface, compiled_config.attribution_window_ms)
        inputs = {
            "events": (row for row in chain(events, impressions) if row["user"] not in suspended),
            "items": map(_convert_item_row, archive.read_rows("items")),
            "follows": (row for row in archive.read_rows("follows") if row["user"] not in suspended),
            "baskets": archive.read_rows("baskets"),
        }
        given = {kind: rows for kind, rows in inputs.items() if row_counts[kind]}
        log = ingest.read(
            events=given.get("events"),
            items=given.get("items"),
            follows=given.get("follows"),
            baskets=given.get("baskets"),
            reading=ingest.Reading(verbatim_ids=True, time_unit="s", skip_bad_rows=True),
            config=event_types,
        )
        log.user_attributes = {row["user"]: row["attributes"] for row in archive.read_rows("user_attributes")}
        log.item_attributes = {
            row["item"]: row["attributes"] for row in archive.read_rows("items") if "attributes" in row
        }
    return log


def _convert_item_row(row: Row) -> Row:
    fields = {name: row.get(name) for name in ("item", *ITEM_FIELDS) if name != "attributes"}
    return fields | {"embedding": get_embedding(row)}


def _iterate_impressions(archive: Archive, surface: str, window_ms: int) -> Iterator[Row]:
    """Yield impressions as rows of events. A user whose id is not stored gets the hexadecimal digest as id."""
    item_ids = {hash_item_id(row["item"]): row["item"] for kind in ("items", "ids") for row in archive.read_rows(kind)}
    kinds = "events", "follows", "user_attributes", "suspensions"
    users = {row["user"] for kind in kinds for row in archive.read_rows(kind)}
    user_ids = {hash_user_id(user).hex(): user for user in users}
    for row in archive.read_rows("feedback"):
        user = user_ids.get(row["person"], row["person"])
        for key, stamp in _select_impressions(row, surface, window_ms):
            if key in item_ids:
                seconds = (stamp >> TIME_SHIFT) / 1000
                yield {"user": user, "item": item_ids[key], "type": IMPRESSION, "time": seconds}


def _select_impressions(row: Row, surface: str, window_ms: int) -> list[list[int]]:
    """Return the item key and the stamp of one user's impressions. An attributed one has the time of its page.

    If the user's pages on `surface` got no impressions, their served items count, unless its exposure is "impressed".
    """
    served, layouts, impressions = unpack_feedback_row(row)
    layout_ids = [layout_id for layout_id, layout in layouts.items() if layout.surface == surface]
    is_included = np.isin(served[:, 2] & LAYOUT_ID_MASK, layout_ids) & (served[:, 1] & FORCED == 0)
    matches = find_latest_rows(served, impressions, window_ms, PAGE_TOLERANCE_MS)
    is_impressed = np.bincount(matches[matches >= 0], minlength=len(served)) > 0
    if not (is_included & is_impressed).any():
        is_impressed = served[:, 1] & TRIAL != 0
    pairs: list[list[int]] = served[is_included & is_impressed, :2].tolist()
    return [*pairs, *impressions.reshape(-1, 2)[matches < 0].tolist()]
