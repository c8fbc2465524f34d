"""Load any input into the table `staged`, with the columns `line`, `parse_error` and trimmed text c0, c1, …"""

import bz2
import gzip
import io
import lzma
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, islice, zip_longest
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import duckdb
import numpy as np

from feedloom.errors import InputError
from feedloom.ingest.options import Reading
from feedloom.ingest.record_parser import ParsedTable, format_cell, parse_records
from feedloom.ingest.text_parser import TextParser

MAX_BATCH_ROWS = 20_000
MAX_BATCH_CHARACTERS = 1 << 23
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_PYTHON_FORMATTED_DTYPES = ("object", "period", "interval", "complex", "Sparse")
_UNSUPPORTED_FORMATS = {  # by the offset and bytes of the file signature
    (0, b"ARROW1\0"): "a Feather file",
    (0, b"\xd0\xcf\x11\xe0"): "a workbook",
    (0, b"SQLite format 3\0"): "a SQLite database",
    (257, b"ustar\0"): "a tar archive",
    (257, b"ustar  \0"): "a tar archive",
}
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, RuntimeError)


@dataclass(frozen=True)
class StagedTable:
    """Describes the source of the table `staged`. `unit` is what its `line` column counts: "line" or "row"."""

    source_name: str
    unit: str
    header: list[str]

    def format_location(self, line: int, column_index: int | None = None) -> str:
        """Return the source name, line number and column name, for an error message."""
        location = f"{self.source_name}, {self.unit} {line}"
        if column_index is None:
            return location
        return f"{location}, column {self.header[column_index].strip()!r}"


@dataclass(frozen=True)
class StagingLoader:
    """Stages the sources of one input kind, and calls `on_rows` with the row count of each batch.

    DuckDB reads only copies in `temporary_directory`, because it would interpret a user's path as a glob or a URL.
    """

    db: duckdb.DuckDBPyConnection
    temporary_directory: Path
    kind: str
    options: Reading
    on_rows: Callable[[int], None]

    @contextmanager
    def stage_source(self, source: object) -> Iterator[StagedTable]:
        """Create the table `staged` from a path, a data frame or an iterable of mappings, and drop it on exit."""
        if isinstance(source, (str, os.PathLike)):
            yield self._stage_file(os.fspath(source))
        elif hasattr(source, "columns"):
            yield self._stage_frame(source, f"the {self.kind} frame")
        elif isinstance(source, Iterable) and not isinstance(source, Mapping) and not hasattr(source, "read"):
            source_name = f"the {self.kind} records"
            yield self._stage_rows(source_name, "row", parse_records(f"{source_name}, row", enumerate(source, 1)))
        else:
            raise InputError(f"{self.kind} must be a path, a data frame or an iterable of dicts, not {source!r:.80}")
        self.db.execute("DROP TABLE staged")

    def _stage_file(self, path: str) -> StagedTable:
        line_counter = count(1)  # its next value is the number of the line that is being decoded
        try:
            with ExitStack() as stack:
                stream = _open_decompressed(path, stack)
                if stream.peek(4).startswith(b"PAR1"):
                    return self._stage_parquet(path, stream)
                for (offset, signature), format_name in _UNSUPPORTED_FORMATS.items():
                    if stream.peek(offset + len(signature)).startswith(signature, offset):
                        raise InputError(f"{path} is {format_name}; save the table as CSV or Parquet")
                text = io.TextIOWrapper(stream, encoding=self.options.encoding, newline="")
                lines = map(itemgetter(0), zip(text, line_counter, strict=False))
                parser = TextParser(
                    db=self.db, temporary_directory=self.temporary_directory, kind=self.kind, options=self.options
                )
                return self._stage_rows(path, "line", parser.parse_lines(path, lines))
        except UnicodeError as error:
            line = next(line_counter)
            cause = str(error)
            if isinstance(error, UnicodeDecodeError):  # `start` is an offset into the block that was being decoded
                line += error.object.count(b"\n", 0, error.start)
                cause = f"the byte 0x{error.object[error.start]:02X}"
            raise InputError(
                f"{path} is not {self.options.encoding} text (line {line}: {cause}); "
                "name its encoding, as in --encoding cp1252 or utf-16"
            ) from None
        except _READ_ERRORS as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

    def _stage_rows(self, source_name: str, unit: str, table: ParsedTable) -> StagedTable:
        self.db.execute("CREATE TABLE staged (line BIGINT, parse_error VARCHAR)")
        column_count = 0
        batch_size = 200
        while True:
            columns = list(zip_longest(*islice(table.rows, batch_size)))[: 2 + len(table.header)]
            for index in range(column_count, len(table.header)):
                self.db.execute(f"ALTER TABLE staged ADD COLUMN c{index} VARCHAR")
            column_count = len(table.header)
            if not columns:
                return StagedTable(source_name=source_name, unit=unit, header=table.header)
            batch = {f"b{i}": np.array(values, object if i else np.int64) for i, values in enumerate(columns)}
            cells = "".join(f", trim_cell(b{i + 2}::VARCHAR) AS c{i}" for i in range(len(columns) - 2))
            with _translate_duckdb_errors(source_name):
                self.db.register("batch", batch)
                self.db.execute(f"INSERT INTO staged BY NAME SELECT b0 AS line, b1 AS parse_error {cells} FROM batch")
                self.db.unregister("batch")
            self.on_rows(len(columns[0]))
            # Estimate the row length from every 50th row, because a row may contain a whole article.
            sample_characters = sum(len(cell or "") + 8 for column in columns[1:] for cell in column[::50])
            batch_size = min(MAX_BATCH_ROWS, 1 + MAX_BATCH_CHARACTERS * len(columns[0][::50]) // sample_characters)

    def _stage_parquet(self, path: str, stream: Any) -> StagedTable:
        copy_path = self.temporary_directory / "input.parquet"
        with copy_path.open("wb") as target:
            shutil.copyfileobj(stream, target)
        with _translate_duckdb_errors(path, temporary_path=str(copy_path)):
            return self._stage_relation(path, self.db.read_parquet(str(copy_path), hive_partitioning=False))

    def _stage_frame(self, frame: Any, source_name: str) -> StagedTable:
        if any(getattr(getattr(frame, "index", None), "names", ())):  # a named pandas index is not among the columns
            frame = frame.reset_index(allow_duplicates=True)
        if hasattr(frame, "isetitem"):  # DuckDB would infer the type of Python objects from a sample
            frame = frame.copy(deep=False)
            for index, dtype in enumerate(frame.dtypes):
                value_dtype = dtype.categories.dtype if hasattr(dtype, "categories") else dtype
                if value_dtype.name.startswith(_PYTHON_FORMATTED_DTYPES):
                    frame.isetitem(index, frame.iloc[:, index].astype(object).map(format_cell, na_action="ignore"))
        elif hasattr(frame, "__arrow_c_stream__"):  # DuckDB would require pyarrow to read a polars frame
            frame = SimpleNamespace(__arrow_c_stream__=frame.__arrow_c_stream__)
        with _translate_duckdb_errors(source_name):
            self.db.register("frame", frame)
            table = self._stage_relation(source_name, self.db.view("frame"))
            self.db.unregister("frame")
            return table

    def _stage_relation(self, source_name: str, relation: duckdb.DuckDBPyRelation) -> StagedTable:
        cells = ", ".join(
            f"trim_cell({_build_text_cast(f'#{index + 1}', str(sql_type))}) AS c{index}"
            for index, sql_type in enumerate(relation.types)
        )
        relation.project(f"row_number() OVER () AS line, NULL::VARCHAR AS parse_error, {cells}").create("staged")
        self.on_rows(len(self.db.table("staged")))
        return StagedTable(source_name=source_name, unit="row", header=relation.columns)


def _build_text_cast(cell: str, sql_type: str) -> str:
    """Return SQL that converts the expression `cell`, of type `sql_type`, to text."""
    if sql_type.endswith("]") or sql_type.startswith(("STRUCT", "MAP")):
        return f"to_json({cell})::VARCHAR"
    if sql_type in ("FLOAT", "DOUBLE"):  # pandas stores an integer column with missing values as floats
        exact_limit = 2**24 if sql_type == "FLOAT" else 2**53
        return f"""CASE WHEN isnan({cell}) THEN NULL WHEN abs({cell}) >= {exact_limit} THEN printf('%.17e', {cell})
                   WHEN {cell} = trunc({cell}) THEN {cell}::BIGINT::VARCHAR ELSE {cell}::VARCHAR END"""
    if sql_type == "BLOB":
        return f"coalesce(try(decode({cell})), {cell}::VARCHAR)"
    return f"{cell}::VARCHAR"


def _open_decompressed(path: str, stack: ExitStack) -> Any:
    """Return a binary stream of the file's decompressed content. Only a zip file must be seekable."""
    stream = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    first_bytes = stream.peek(8)
    if first_bytes.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(stream))
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
        if len(members) != 1:
            raise InputError(f"{path} is a workbook or an archive of several files; save the table as CSV")
        return stack.enter_context(archive.open(members[0]))
    for signature, open_stream in _DECOMPRESSORS.items():
        if first_bytes.startswith(signature):
            return stack.enter_context(open_stream(stream))
    return stream


@contextmanager
def _translate_duckdb_errors(source_name: str, temporary_path: str | None = None) -> Iterator[None]:
    """Re-raise DuckDB errors as `InputError`, with `source_name` substituted for `temporary_path`."""
    try:
        yield
    except (duckdb.Error, ImportError) as error:
        message = str(error).replace(temporary_path, source_name) if temporary_path else str(error)
        raise InputError(f"cannot read {source_name}: {message.splitlines()[0][:200]}") from error
