"""Decide whether a column holds event values or ratings, and whether the ratings have the configured scale."""

from collections.abc import Sequence
from dataclasses import replace

import duckdb

from feedloom.config.events import RATING
from feedloom.errors import InputError
from feedloom.ingest.columns import ColumnMapping
from feedloom.ingest.options import Reading
from feedloom.ingest.staging import StagedTable

_MIN_CONCLUSIVE_ROWS = 100  # fewer ratings of at most 1 may simply be low


def check_value_columns(
    db: duckdb.DuckDBPyConnection,
    table: StagedTable,
    mapping: ColumnMapping,
    options: Reading,
    default_scale: Sequence[float] | None,
) -> ColumnMapping:
    """Return `mapping` without the value and rating columns that only have such a name.

    `default_scale` holds the lowest and highest built-in rating, or is None if the configuration sets its own.
    Raises `InputError` for ratings on another scale, which the built-in weights would misread.
    """
    for field in ("value", RATING):
        index = mapping.fields.get(field)
        if index is None:
            continue
        is_requested = any(options.columns.get(key) for key in (field, f"events.{field}"))
        has_digits, count, minimum, maximum = db.execute(f"""
            SELECT bool_or(regexp_matches(c{index}, '^[-−+.]?\\d')), count(number), min(number), max(number)
            FROM (SELECT c{index}, CASE WHEN isfinite(parse_number(c{index})) THEN parse_number(c{index}) END AS number
                  FROM staged)""").fetchall()[0]
        has_default_scale = field == RATING and default_scale is not None and "type" not in mapping.fields
        is_implicit_feedback = has_default_scale and count >= _MIN_CONCLUSIVE_ROWS and minimum == maximum == 1
        if not is_requested and (not has_digits or is_implicit_feedback):
            fields = {name: column for name, column in mapping.fields.items() if name != field}
            mapping = replace(mapping, fields=fields, unused_names=[*mapping.unused_names, table.header[index]])
        elif has_default_scale and default_scale and count:
            lowest, highest = default_scale
            if maximum > highest or minimum < 0 or (count >= _MIN_CONCLUSIVE_ROWS and maximum <= lowest):
                raise InputError(
                    f"{table.source_name}: the ratings in {table.header[index]!r} range from {minimum:g} to "
                    f"{maximum:g}, but the built-in scale is {lowest:g} to {highest:g}. Set {RATING} = "
                    "{ weights_by_value = [[VALUE, WEIGHT], ...] } under [events], or pass --column rating= to "
                    "read the rows as views"
                )
    return mapping
