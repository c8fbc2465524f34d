"""Read the embeddings of items, from a column or from a .npy file with one row for each row of an items file."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from feedloom.errors import InputError
from feedloom.ingest.columns import ColumnMapping
from feedloom.ingest.fields import FieldExpression, StagedColumn
from feedloom.ingest.options import Reading
from feedloom.ingest.staging import StagedTable
from feedloom.records import MAX_DIMENSION, MAX_NORM, MIN_NORM

_BATCH_COMPONENTS = 1 << 20
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
# The first alternative reads JSON and Python. The second reads numpy, Postgres and delimited numbers.
_PARSE_VECTOR = r"""CASE WHEN regexp_matches({t}, '^\[(\]$|[^,]*,)') THEN coalesce(try_cast({t} AS DOUBLE[]), [NULL])
    ELSE [try_cast(part AS DOUBLE) FOR part IN
          regexp_split_to_array(trim({t}, '[]{}()" ' || chr(10) || chr(13)), '\s*[,;|]\s*|\s+')] END"""


def build_embedding_expression(column: StagedColumn) -> FieldExpression:
    """Read a list of numbers, whose length must be that of earlier sources, or else the column's most common one."""
    sql = f"nullif({_PARSE_VECTOR.replace('{t}', 'nullif_marker({t})')}, [])"
    dimension = column.db.execute("SELECT first(len(embedding)) FROM items WHERE embedding IS NOT NULL").fetchall()[0][
        0
    ]
    if dimension is None:
        sample = f"SELECT {column.sql_name} AS t FROM staged WHERE len(t) > 4 LIMIT 101"
        dimension = column.db.execute(f"SELECT mode(len({sql.replace('{t}', 't')})) FROM ({sample})").fetchall()[0][0]
    norm = "sqrt(list_sum([value * value FOR value IN {v}]))"
    errors = {
        "list_count({v}) < len({v})": "is not a list of numbers",
        f"len({{v}}) > {MAX_DIMENSION}": f"has more than {MAX_DIMENSION} values",
        "list_bool_or([NOT isfinite(value) FOR value IN {v}])": "contains NaN or infinity",
        "list_max({v}) = 0 AND list_min({v}) = 0": "is all zeros, so it has no direction; leave it empty",
        f"{norm} NOT BETWEEN {MIN_NORM} AND {MAX_NORM}": "has a norm outside the range of float32",
        f"len({{v}}) != {dimension or 1}": f"does not have {dimension or 1} values, as the other embeddings do",
    }
    return FieldExpression(sql=sql, errors=errors)


def find_embeddings_file(source: object, mapping: ColumnMapping, options: Reading) -> Path | None:
    """Return `options.embeddings`, or else the file beside the items file `source` with the extension .npy."""
    if options.embeddings is not None:
        return Path(options.embeddings) if options.embeddings else None
    if not isinstance(source, (str, os.PathLike)) or "embedding" in mapping.fields:
        return None
    path = Path(source)
    path = (path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path).with_suffix(".npy")
    return path if path.is_file() else None


def stage_embeddings_file(
    db: duckdb.DuckDBPyConnection, path: Path, table: StagedTable, mapping: ColumnMapping
) -> tuple[StagedTable, ColumnMapping]:
    """Append the rows of the .npy file to the non-blank rows of `staged`, as the embedding column."""
    matrix = _open_matrix(path)
    is_blank_row = " AND ".join(f"is_blank(c{index})" for index in range(len(table.header)))
    db.execute(f"DELETE FROM staged WHERE parse_error IS NULL AND {is_blank_row}")
    if len(matrix) != (row_count := len(db.table("staged"))):
        raise InputError(f"{path} has {len(matrix):,} rows, but {table.source_name} has {row_count:,}")
    column_index = len(table.header)
    db.execute(f"CREATE TABLE vectors (c{column_index} VARCHAR)")
    batch_size = _BATCH_COMPONENTS // matrix.shape[1]
    dtype = np.float32 if matrix.dtype.kind == "f" and matrix.itemsize <= 4 else np.float64
    for start in range(0, len(matrix), batch_size):
        columns = np.ascontiguousarray(matrix[start : start + batch_size].T, dtype)
        db.register("batch", {f"v{index}": values for index, values in enumerate(columns)})
        # DuckDB reads numpy's NaN as NULL.
        db.execute(
            "INSERT INTO vectors SELECT [coalesce(v, 'nan') FOR v IN list_value(*COLUMNS(*))]::VARCHAR FROM batch"
        )
        db.unregister("batch")
    db.execute("CREATE OR REPLACE TABLE staged AS FROM staged POSITIONAL JOIN vectors; DROP TABLE vectors")
    return (
        replace(table, header=[*table.header, path.name]),
        replace(mapping, fields=mapping.fields | {"embedding": column_index}),
    )


def _open_matrix(path: Path) -> Any:
    """Map the file into memory. It is never unpickled."""
    try:
        matrix = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiu" or not 0 < matrix.shape[1] <= MAX_DIMENSION:
        raise InputError(
            f"{path} has shape {matrix.shape} and dtype {matrix.dtype}; "
            f"it must be a matrix of numbers with one row for each item and at most {MAX_DIMENSION} columns"
        )
    return matrix
