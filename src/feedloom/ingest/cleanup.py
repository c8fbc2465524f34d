"""Filter and deduplicate validated rows, and describe data that the user may not expect."""

from collections.abc import Collection, Iterator

import duckdb

from feedloom.config.schema import SERVED
from feedloom.errors import InputError
from feedloom.records import MAX_LABELS, MAX_TEXT_LENGTH

_HAS_NO_FIELDS = """author IS NULL AND created IS NULL AND lat IS NULL AND quality IS NULL AND title IS NULL
                    AND text IS NULL AND expires IS NULL AND original IS NULL AND embedding IS NULL
                    AND coalesce(len(tags), 0) = 0"""


def remove_unused_rows(db: duckdb.DuckDBPyConnection, weighted_types: Collection[str]) -> Iterator[str]:
    """Delete ignored events and reduce each item to one row. Yield a note for each kind of deleted row."""
    if SERVED not in weighted_types:
        yield from _count_rows(
            db,
            f"DELETE FROM events WHERE type = '{SERVED}'",
            f"Rows of type {SERVED!r}, which is neither exposure nor interest, left out",
        )
    yield from _count_rows(
        db, "DELETE FROM events WHERE type IS NULL", "Events of the types that were mapped to nothing, left out"
    )
    db.execute(f"""CREATE TABLE variant_rows AS
                   SELECT rowid AS row_id, source, line, item, attributes FROM items
                   WHERE {_HAS_NO_FIELDS} AND item IN (SELECT item FROM items WHERE NOT ({_HAS_NO_FIELDS}))""")
    yield from _count_rows(
        db,
        "DELETE FROM items WHERE rowid IN (SELECT row_id FROM variant_rows)",
        "Item rows with only an id and attributes, merged into the item's full row",
    )
    yield from _count_rows(
        db,
        """DELETE FROM items WHERE rowid IN (
               SELECT rowid FROM items QUALIFY row_number() OVER (PARTITION BY item ORDER BY source DESC, line DESC) > 1
           )""",
        "Item rows replaced by a later row with the same id",
    )
    _merge_variant_attributes(db)


def truncate_long_texts(db: duckdb.DuckDBPyConnection) -> Iterator[str]:
    """Truncate each item's text to MAX_TEXT_LENGTH, and yield a note if any was longer."""
    return _count_rows(
        db,
        f"UPDATE items SET text = left(text, {MAX_TEXT_LENGTH}) WHERE length(text) > {MAX_TEXT_LENGTH}",
        f"Items whose text was truncated to {MAX_TEXT_LENGTH:,} characters",
    )


def _merge_variant_attributes(db: duckdb.DuckDBPyConnection) -> None:
    """Append to each item's attributes the new values in the variant rows that follow its full row."""
    (updated_count,) = db.execute("""
        UPDATE items
        SET attributes = [
            deduplicate_list(attributes[i] || flatten([variant[i] FOR variant IN variants]))
            FOR i IN range(1, len(attributes) + 1)
        ]
        FROM (
            SELECT item, list(v.attributes ORDER BY v.source, v.line) AS variants
            FROM variant_rows v JOIN items USING (item)
            WHERE v.attributes IS NOT NULL AND (v.source, v.line) > (items.source, items.line) GROUP BY item
        ) AS merged
        WHERE items.item = merged.item""").fetchall()[0]
    db.execute("DROP TABLE variant_rows")
    if not updated_count:
        return
    query = f"SELECT min(item) FROM items WHERE coalesce(len(tags), 0) + len(flatten(attributes)) > {MAX_LABELS}"
    (item,) = db.execute(query).fetchall()[0]
    if item is not None:
        raise InputError(
            f"the rows of item {item!r} have more than {MAX_LABELS} tags and attribute values; omit an --attribute"
        )


def describe_anomalies(db: duckdb.DuckDBPyConnection) -> Iterator[str]:
    """Yield notes about valid rows that may indicate a mistake in the input or the options."""
    yield from _count_rows(
        db,
        "SELECT count(*) FROM events ANTI JOIN items USING (item) WHERE EXISTS (FROM items)",
        "Events on ids that are not among the items, which are never served",
    )
    yield from _count_rows(
        db, "SELECT count(*) FROM events WHERE time IS NULL", "Events with no time, counted as the oldest of all"
    )
    yield from _count_rows(
        db,
        """SELECT count(*) FROM items WHERE len(tags) = 1 AND regexp_matches(tags[1], '[,;]')
           AND NOT EXISTS (FROM items WHERE len(tags) > 1)""",
        "Items whose only tag contains a comma or semicolon, which --tag-separator can split",
    )
    for kind, field in (("events", "user"), ("events", "item"), ("items", "author"), ("baskets", "basket")):
        query = f"""SELECT "{field}", count(*) FROM {kind} WHERE is_null_marker("{field}")
                    GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"""
        for text, row_count in db.execute(query).fetchall():
            yield f"Rows of {kind} whose {field} is {text!r}, which is read as an id, not as null: {row_count:,}."
    query = r"""
        SELECT min(item), max(item)
        FROM (SELECT item FROM events UNION SELECT item FROM baskets UNION SELECT item FROM items)
        GROUP BY regexp_replace(lower(nfc_normalize(item)), '\pZ+', ' ', 'g') HAVING count(*) > 1 ORDER BY 1 LIMIT 1"""
    for first, second in db.execute(query).fetchall():
        yield f"Ids that differ only in case, spacing or Unicode normalisation are distinct: {first!a} and {second!a}."


def _count_rows(db: duckdb.DuckDBPyConnection, statement: str, description: str) -> Iterator[str]:
    """Execute a statement that returns a row count, and yield a note unless the count is 0."""
    (row_count,) = db.execute(statement).fetchall()[0]
    if row_count:
        yield f"{description}: {row_count:,}."
