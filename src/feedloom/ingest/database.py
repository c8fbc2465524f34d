"""A private DuckDB database that spills to a temporary directory, so that memory use is bounded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from feedloom.errors import InputError
from feedloom.ingest.options import Reading

MEMORY_LIMIT = "512MB"
MAX_THREADS = 4  # each thread needs a fraction of MEMORY_LIMIT

_SCHEMA = """
CREATE TABLE events (source INT, line BIGINT, failed_rule INT, "user" TEXT, item TEXT, type TEXT DEFAULT 'view',
                     time BIGINT, value DOUBLE);
CREATE TABLE follows (source INT, line BIGINT, failed_rule INT, "user" TEXT, author TEXT, time BIGINT);
CREATE TABLE baskets (source INT, line BIGINT, failed_rule INT, basket TEXT, item TEXT, time BIGINT);
CREATE TABLE items (source INT, line BIGINT, failed_rule INT, item TEXT, author TEXT, created BIGINT, lat DOUBLE,
                    lon DOUBLE, tags TEXT[], quality DOUBLE, title TEXT, expires BIGINT, attributes TEXT[][],
                    original TEXT, text TEXT, embedding DOUBLE[]);
"""


@contextmanager
def open_database(options: Reading) -> Iterator[tuple[duckdb.DuckDBPyConnection, Path]]:
    """Yield a connection with one empty table per input kind and the macros of macros.sql, and its directory."""
    with TemporaryDirectory(prefix="feedloom-") as directory:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": MEMORY_LIMIT,
            "threads": min(MAX_THREADS, os.cpu_count() or 1),
            "temp_directory": directory,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
        }
        with duckdb.connect(config=settings) as db:
            db.execute("SET enable_progress_bar = false")
            db.execute("SET pandas_analyze_sample = 0")  # object columns contain text; sampling a sparse one can fail
            _apply_time_options(db, options)
            db.execute((files("feedloom.ingest") / "macros.sql").read_text(encoding="utf-8"))
            db.execute(_SCHEMA)
            yield db, Path(directory)


def _apply_time_options(db: duckdb.DuckDBPyConnection, options: Reading) -> None:
    """Set the session's time zone and the SQL variables `time_unit` and `time_format`."""
    try:
        db.execute("SET TimeZone = ?", [options.timezone])
    except duckdb.Error:
        raise InputError(f"DuckDB has no rules for the time zone {options.timezone!r}; upgrade duckdb") from None
    db.execute("SET VARIABLE time_unit = ?::VARCHAR", [options.time_unit])
    db.execute("SET VARIABLE time_format = ?::VARCHAR", [options.time_format])
    try:
        db.execute("SELECT try_strptime('', getvariable('time_format'))")
    except duckdb.Error as error:
        raise InputError(f"the time format {options.time_format!r} is invalid: {str(error).splitlines()[0]}") from None
