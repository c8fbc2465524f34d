"""Read and validate all inputs."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import duckdb

from feedloom.config import IMPRESSION, ConfigSource, load
from feedloom.config.events import RATING, EventWeight, get_event_settings
from feedloom.config.schema import SERVED
from feedloom.errors import InputError, suggest_name
from feedloom.ingest.cleanup import describe_anomalies, remove_unused_rows, truncate_long_texts
from feedloom.ingest.columns import ColumnMapping, find_columns, map_columns, validate_column_options
from feedloom.ingest.database import open_database
from feedloom.ingest.dataset import Log
from feedloom.ingest.embeddings import find_embeddings_file, stage_embeddings_file
from feedloom.ingest.options import Progress, Reading, ignore_progress
from feedloom.ingest.ratings import check_value_columns
from feedloom.ingest.staging import StagedTable, StagingLoader
from feedloom.ingest.validation import RowValidator

_BOOLEAN_TEXTS = ("true", "false", "yes", "no")
_BOOLEAN_TEXTS_BY_COLUMN = {  # aliases of time and id fields that are also common names of flags
    "published": (*_BOOLEAN_TEXTS, "1", "0", "-1"),
    "created": _BOOLEAN_TEXTS,
    "expires": _BOOLEAN_TEXTS,
    "original": _BOOLEAN_TEXTS,
}
_TIMESTAMP = re.compile(r"\d{9,}(\.\d+)?|\d{4}-\d\d-\d\d[T ]\d\d:.*")


def read(
    *,
    events: object = None,
    items: object = None,
    follows: object = None,
    baskets: object = None,
    reading: Reading | None = None,
    config: ConfigSource = None,
    progress: Progress = ignore_progress,
) -> Log:
    """Validate the inputs and return their records. Close the result to delete its temporary files.

    Each input is a path or a data frame, a list of those, or an iterable of dicts. `config` is the engine's
    configuration, which defines the event types. Invalid input raises `InputError` with its file, line and column.
    """
    options = reading or Reading()
    weighted_types = load(config).events
    event_types = {*weighted_types, IMPRESSION, SERVED}
    validate_column_options(options)
    for name, target in options.event_types.items():
        if target and target not in event_types:
            advice = suggest_name(target, event_types)
            raise InputError(f"--event-type maps {name!r} to the unknown type {target!r}; {advice}")
    arguments = {"items": items, "follows": follows, "baskets": baskets, "events": events}
    inputs = {kind: _list_sources(argument) for kind, argument in arguments.items() if argument is not None}
    if options.embeddings and len(inputs.get("items", ())) != 1:
        raise InputError("--embeddings needs exactly one items input; with several, put NAME.npy beside each NAME.csv")

    with ExitStack() as resources:
        db, directory = resources.enter_context(open_database(options))
        validator = RowValidator(db=db, options=options, event_types=event_types)
        try:
            notes = list(
                _validate_inputs(inputs, validator, directory, progress, _get_default_scale(weighted_types[RATING]))
            )
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise InputError(f"the input does not fit in {directory.parent}: {str(error).splitlines()[0]}") from error
        errors = validator.errors
        if errors.row_count:
            summary = f"{errors.row_count:,} bad row{'s' * (errors.row_count > 1)}"
            if not options.skip_bad_rows:
                raise InputError(f"{summary}; nothing was written. Pass --skip-bad-rows to go on.\n{errors}")
            notes.append(f"Skipped {summary}:\n{errors}")
        notes += remove_unused_rows(db, weighted_types)
        notes += truncate_long_texts(db)
        notes += describe_anomalies(db)
        return Log(
            db=db,
            resources=resources.pop_all(),
            kinds=list(inputs),
            attributes=options.attributes,
            skipped=errors.row_count,
            notes=notes,
        )


def parse_timestamp(text: str, reading: Reading | None = None, name: str = "the time") -> float:
    """Parse `text` in any time format that files may use, and return Unix seconds. `name` labels it in errors."""
    options = reading or Reading()
    with open_database(options) as (db, directory):
        loader = StagingLoader(
            db=db, temporary_directory=directory, kind="events", options=options, on_rows=lambda row_count: None
        )
        validator = RowValidator(db=db, options=options, event_types=())
        mapping = ColumnMapping(fields={"time": 0}, attributes={}, unused_names=[])
        with loader.stage_source([{"time": text}]) as table:
            try:
                validator.insert_valid_rows("events", 0, table, mapping)
            except InputError as error:
                raise InputError(str(error).replace(table.format_location(1, 0), name)) from None
        rows = db.execute("SELECT time / 1e3 FROM events WHERE time IS NOT NULL").fetchall()
    if not rows:
        raise InputError(f"{name}: {text!r} is not a time; write it as in 2024-01-31T18:00:00Z or as Unix seconds")
    return float(rows[0][0])


@dataclass
class _ProgressCounter:
    """Reports the cumulative row count of a stage whose total is unknown until it ends."""

    progress: Progress
    stage: str
    row_count: int = 0

    def add_rows(self, row_count: int) -> None:
        self.row_count += row_count
        self.progress(self.stage, self.row_count, 0)

    def report_completion(self) -> None:
        self.progress(self.stage, self.row_count, self.row_count)


def _get_default_scale(rating: EventWeight) -> Sequence[float] | None:
    """Return the lowest and highest value in the settings of `rating`, if those are the built-in ones."""
    points = get_event_settings(rating).weights_by_value
    return (points[0][0], points[-1][0]) if rating == load().events[RATING] else None


def _list_sources(argument: object) -> list[object]:
    """Return the files, data frames or record iterables in one argument of `read`."""
    sources: Iterable[object] = [argument]
    if isinstance(argument, (list, tuple)) and all(
        isinstance(element, (str, os.PathLike)) or hasattr(element, "columns") for element in argument
    ):
        sources = argument
    return [file for source in sources for file in _expand_directory(source)]


def _expand_directory(source: object) -> Sequence[object]:
    """Return a directory's files without Spark's markers, checksums and empty partitions, or else `[source]`."""
    if not (isinstance(source, (str, os.PathLike)) and os.path.isdir(source)):
        return [source]
    try:
        paths = sorted(path for path in Path(source).iterdir() if not path.name.startswith((".", "_")))
        paths = [path for path in paths if path.suffix != ".npy"]  # embeddings of the file with the same stem
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error
    for path in paths:
        if path.is_dir():  # its name may encode a column, as in type=like
            raise InputError(f"{source} contains the subdirectory {path.name}; pass directories with only files")
    if not paths:
        raise InputError(f"{source} is an empty directory")
    return [path for path in paths if not path.is_file() or path.stat().st_size] or paths


def _validate_inputs(
    inputs: dict[str, list[object]],
    validator: RowValidator,
    directory: Path,
    progress: Progress,
    default_scale: Sequence[float] | None,
) -> Iterator[str]:
    """Stage and validate every source. Yield a note for each source that has unused columns."""
    db = validator.db
    options = validator.options
    source_indices = count()
    unmatched_columns = {field: name for field, name in options.columns.items() if name and "." not in field}
    for kind, sources in inputs.items():
        counter = _ProgressCounter(progress=progress, stage=f"Reading {kind}")
        counter.add_rows(0)
        loader = StagingLoader(
            db=db, temporary_directory=directory, kind=kind, options=options, on_rows=counter.add_rows
        )
        for source in sources:
            with loader.stage_source(source) as table:
                if not table.header and not len(db.table("staged")):
                    continue
                if not table.header and table.unit == "row":
                    raise InputError(f"{table.source_name} have no keys; give a dict for each row")
                mapping = map_columns(table.source_name, table.header, kind, options, _find_boolean_columns(db, table))
                if table.unit == "line" and kind not in options.headers:
                    _reject_data_as_header(table, mapping, kind)
                mapping = _join_date_and_time(db, table, mapping)
                mapping = check_value_columns(db, table, mapping, options, default_scale)
                if kind == "items" and (path := find_embeddings_file(source, mapping, options)):
                    table, mapping = stage_embeddings_file(db, path, table, mapping)
                    yield f"The embeddings of {table.source_name} are the rows of {path}."
                validator.insert_valid_rows(kind, next(source_indices), table, mapping)
            for field in mapping.fields:
                if find_columns(table.header, unmatched_columns.get(field, "")):
                    unmatched_columns.pop(field, None)
            if mapping.unused_names:
                names = ", ".join(name.strip() for name in mapping.unused_names)
                yield f"Columns of {table.source_name} left unused: {names}."
        counter.report_completion()
    for field, name in unmatched_columns.items():
        raise InputError(f"--column {field}={name}: no input that takes the field {field} has a column {name!r}")


def _find_boolean_columns(db: duckdb.DuckDBPyConnection, table: StagedTable) -> list[int]:
    """Return the indices of the columns that have the name of a time or id field but contain only booleans."""
    return [
        index
        for name, texts in _BOOLEAN_TEXTS_BY_COLUMN.items()
        for index in find_columns(table.header, name)
        if db.execute(f"SELECT bool_and(lower(nullif_marker(c{index})) IN {texts}) FROM staged").fetchall()[0][0]
    ]


def _reject_data_as_header(table: StagedTable, mapping: ColumnMapping, kind: str) -> None:
    """Raise `InputError` if the header is evidently the first data row of a headerless file, which would be lost."""
    names = [name.strip() for name in table.header]
    column_numbers = [name for name in names if name]
    if column_numbers == [str(number) for number in range(len(column_numbers))]:  # the default names in pandas
        return
    for index, name in enumerate(names):
        if _TIMESTAMP.fullmatch(name) or (name.isdecimal() and index in mapping.fields.values()):
            raise InputError(
                f"{table.source_name}: the header contains the value {name!r}, so it looks like a data row; "
                f"name every column with --header {kind}=NAME,NAME,..."
            )


def _join_date_and_time(db: duckdb.DuckDBPyConnection, table: StagedTable, mapping: ColumnMapping) -> ColumnMapping:
    """Prefix an unused date column to a time column that contains only times of day. Return the updated mapping."""
    time_index = mapping.fields.get("time", mapping.fields.get("created"))
    date_indices = find_columns(table.header, "date")
    if time_index is None or len(date_indices) != 1:
        return mapping
    date_name = table.header[date_indices[0]]
    if date_name not in mapping.unused_names:
        return mapping
    time = f"nullif_marker(c{time_index})"
    if not db.execute(f"SELECT bool_and(is_time_of_day({time})) FROM staged").fetchall()[0][0]:
        return mapping
    db.execute(
        f"UPDATE staged SET c{time_index} = nullif(concat_ws(' ', nullif_marker(c{date_indices[0]}), {time}), '')"
    )
    return replace(mapping, unused_names=[name for name in mapping.unused_names if name != date_name])
