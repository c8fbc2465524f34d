"""For each field type, the SQL that converts its text to a value and the conditions that make the value invalid."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import duckdb

from feedloom.errors import InputError
from feedloom.ingest.columns import get_tag_separator
from feedloom.ingest.options import Reading
from feedloom.ingest.record_parser import flatten_labels
from feedloom.ingest.staging import StagedTable
from feedloom.records import MAX_ID_LENGTH, MAX_TIMESTAMP, MAX_TITLE_LENGTH

UNKNOWN_TYPE_MESSAGE = "is not an event type (map it with --event-type NAME=TYPE, or add it under [events])"

_INTEGER = r"-?\d+"
_INTEGRAL_FLOAT = r"-?\d{1,15}[.,]0+"
_SCIENTIFIC_NOTATION = r"-?\d[.,]\d+[eE]\+?\d+"  # invalid as an id, whatever the column's other values are
_REFORMATTED_NUMBER = rf"{_SCIENTIFIC_NOTATION}|-?\d[eE]\+\d+|-?\d{{16,}}[.,]0+|-?\d{{1,3}}([,.\pZ]\d{{3}})+"
_SPREADSHEET_ERROR = r"#(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC|ERROR)!|#NAME\?"
_TOTAL_LABELS = ("total", "totals", "grand total", "total général", "summe", "gesamt", "totaal", "totale")
_TRUNCATED_NUMBER = r"\d([.,]\d{1,5})?[eE]\+\d+"  # a spreadsheet keeps six digits of a long number
_DAY_AND_MONTH = r"^(?:[A-Za-z]+,? )?(\d\d?)[-/. ](\d\d?)[-/. ]\d"
_DOMINANT_FRACTION = 0.9  # of a column, so that a few typos or placeholders do not change how the rest is parsed
_COMPACT_DATE_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}  # by digit count
_FIRST_CELL = "min({'line': line, 't': t})"


@dataclass(frozen=True)
class FieldExpression:
    """SQL for a field's value, and error messages by the SQL condition that triggers them.

    In both, `{t}` is a placeholder for the cell's text. In the conditions, `{v}` is a placeholder for the value.
    """

    sql: str
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StagedColumn:
    """One column of the table `staged`. Some formats can be inferred only from the whole column."""

    db: duckdb.DuckDBPyConnection
    table: StagedTable
    index: int
    options: Reading

    @property
    def sql_name(self) -> str:
        return f"c{self.index}"

    def compute_aggregates(self, aggregates: str, where: str = "true") -> Any:
        """Return the SQL `aggregates` over the non-null cells that satisfy `where`. Both refer to the text as `t`."""
        rows = f"(SELECT line, {self.sql_name} AS t FROM staged)"
        return self.db.execute(f"SELECT {aggregates} FROM {rows} WHERE t IS NOT NULL AND {where}").fetchall()[0]

    def create_error(self, cell: dict[str, Any], message: str) -> InputError:
        """Return an error located at `cell`, which has the keys `line` and `t`."""
        return InputError(f"{self.table.format_location(cell['line'], self.index)}: {cell['t']!r} {message}")


def build_id_expression(column: StagedColumn, required: bool) -> FieldExpression:
    """Read ids as text. Only an all-numeric column gets the stricter checks for conversion through a float."""
    sql = "{t}"
    errors = {}
    if not column.options.verbatim_ids:
        if not required:
            sql = "nullif_strict_marker({t})"
        any_number = f"{_INTEGER}|{_INTEGRAL_FLOAT}|{_REFORMATTED_NUMBER}|{_SPREADSHEET_ERROR}"
        is_numeric, is_float = column.compute_aggregates(
            f"bool_and(regexp_full_match(t, '{any_number}')),bool_and(regexp_full_match(t, '{_INTEGRAL_FLOAT}'))",
            where=f"NOT is_null_marker(t) AND lower(t) NOT IN {_TOTAL_LABELS}",
        )
        if is_numeric:
            sql = "strip_zero_fraction(nullif_marker({t}))" if is_float else "nullif_marker({t})"
        (last_line,) = column.compute_aggregates("coalesce(max(line), 0)")
        errors[f"regexp_full_match({{t}}, '{_REFORMATTED_NUMBER if is_numeric else _SCIENTIFIC_NOTATION}')"] = (
            "is an id that was reformatted as a number; export ids as text, or pass --verbatim-ids"
        )
        errors[f"regexp_full_match({{t}}, '{_SPREADSHEET_ERROR}')"] = "is a spreadsheet error value, not an id"
        errors["is_nested({t})"] = "is a list or an object, not an id; give one id per row, or pass --verbatim-ids"
        errors[f"line = {last_line} AND lower({{t}}) IN {_TOTAL_LABELS}"] = (
            "looks like the label of a row of totals; delete the row, or pass --verbatim-ids"
        )
    if required:
        errors["{t} IS NULL"] = "is empty"
        errors["{v} IS NULL"] = "marks a missing id; pass --verbatim-ids if it is a real one"
    errors[f"length({{v}}) > {MAX_ID_LENGTH}"] = f"is longer than {MAX_ID_LENGTH} characters"
    return FieldExpression(sql=sql, errors=errors)


def build_number_expression(minimum: float, maximum: float) -> FieldExpression:
    """Read a number in [minimum, maximum]."""
    return FieldExpression(
        sql="parse_number(nullif_marker({t}))",
        errors={
            "{v} IS NULL AND NOT is_null_marker({t})": "is not a number",
            f"{{v}} NOT BETWEEN {minimum} AND {maximum}": f"is not between {minimum} and {maximum}",
        },
    )


def build_text_expression() -> FieldExpression:
    """Read NFC-normalised text of any length."""
    return FieldExpression(sql="nfc_normalize(nullif_strict_marker({t}))", errors={})


def build_value_expression() -> FieldExpression:
    """Read an event's value, which is any finite number."""
    return FieldExpression(
        sql="parse_number(nullif_marker({t}))",
        errors={"NOT coalesce(isfinite({v}), is_null_marker({t}))": "is not a finite number"},
    )


def build_title_expression() -> FieldExpression:
    """Read a title as NFC-normalised text."""
    return FieldExpression(
        sql=build_text_expression().sql,
        errors={f"length({{v}}) > {MAX_TITLE_LENGTH}": f"is longer than {MAX_TITLE_LENGTH} characters"},
    )


def build_original_expression(column: StagedColumn) -> FieldExpression:
    """Read the id of a reposted item. A null marker read as an id would make most rows reposts of one item."""
    expression = build_id_expression(column, required=False)
    if column.options.verbatim_ids:
        return expression
    return FieldExpression(sql=f"nullif_marker({expression.sql})", errors=expression.errors)


def build_labels_expression(column: StagedColumn) -> FieldExpression:
    """Read tags or attribute values as a list. Booleans and integral floats get the text of their typed form."""
    _flatten_nested_cells(column)
    is_bracketed, is_boolean, is_float = column.compute_aggregates(
        f"bool_and(is_bracketed(t)), bool_and(lower(t) IN ('true', 'false')),"
        f"bool_and(regexp_full_match(t, '{_INTEGRAL_FLOAT}'))",
        where="NOT is_null_marker(t)",
    )
    text = "nullif_strict_marker({t})"
    if is_boolean:
        text = f"lower({text})"
    elif is_float:
        text = f"strip_zero_fraction({text})"
    variable = f"separator_{column.index}"
    separator = get_tag_separator(column.table.header, column.index, column.options)
    column.db.execute(f"SET VARIABLE {variable} = ?::VARCHAR", [separator])
    return FieldExpression(
        sql=f"parse_list({text}, {bool(is_bracketed)}, getvariable('{variable}'))",
        errors={
            "list_bool_or([is_serialised_collection(label) FOR label IN {v}])": (
                "contains a malformed list, or an object with no name, title, label, tag or text key"
            ),
            f"list_max([length(label) FOR label IN {{v}}]) > {MAX_ID_LENGTH}": (
                f"has a value longer than {MAX_ID_LENGTH} characters"
            ),
        },
    )


def _flatten_nested_cells(column: StagedColumn) -> None:
    """Replace each cell of `column` that contains objects or nested lists with a flat JSON array."""
    if not column.compute_aggregates("bool_or(has_nested_labels(t))")[0]:
        return
    name = column.sql_name
    column.db.create_function("flatten_labels", flatten_labels)
    column.db.execute(f"UPDATE staged SET {name} = flatten_labels({name}) WHERE has_nested_labels({name})")
    column.db.remove_function("flatten_labels")


def build_event_type_expression(column: StagedColumn, known_types: Collection[str]) -> FieldExpression:
    """Read an event type, preferring an exact match to a case-insensitive one. A type mapped to "" gives NULL."""
    renames = column.options.event_types
    folded_renames = {name.casefold(): target for name, target in renames.items()}
    aliases = {name.casefold(): name for name in known_types} | folded_renames
    aliases |= {name: name for name in known_types if name.casefold() not in folded_renames} | dict(renames)
    (distinct_texts,) = column.compute_aggregates("list(DISTINCT t)[:10000]")
    types = {text: aliases.get(text, aliases.get(text.casefold())) for text in distinct_texts or ()}
    types = {text: target for text, target in types.items() if target is not None}
    column.db.execute("SET VARIABLE type_texts = ?::VARCHAR[]", [list(types)])
    column.db.execute("SET VARIABLE type_names = ?::VARCHAR[]", [list(types.values())])
    index = "list_position(getvariable('type_texts'), {t})"
    return FieldExpression(
        sql=f"CASE WHEN {{t}} IS NULL THEN 'view' ELSE nullif(getvariable('type_names')[{index}], '') END",
        errors={f"{{t}} IS NOT NULL AND {index} IS NULL": UNKNOWN_TYPE_MESSAGE},
    )


def build_timestamp_expression(column: StagedColumn, min_seconds: float) -> FieldExpression:
    """Read a time as integer Unix milliseconds. Times before `min_seconds` are invalid."""
    options = column.options
    parsers = []
    needs_inference = "NOT is_iso_8601(t) AND NOT is_null_marker(t) AND NOT is_no_expiry_marker(t)"
    if options.time_format:
        parsers.append("to_epoch_ms(try_strptime({t}, getvariable('time_format')))")
        needs_inference += " AND try_strptime(t, getvariable('time_format')) IS NULL"
    text = "{t}"
    if not options.time_unit and (digit_count := _detect_compact_dates(column, needs_inference)):
        digits = f"regexp_extract({{t}}, '^(\\d{{{digit_count}}})([.,]0+)?$', 1)"
        parsers.append(f"to_epoch_ms(try_strptime({digits}, '{_COMPACT_DATE_FORMATS[digit_count]}'))")
        text = "CASE WHEN coalesce(parse_number({t}), 0) = 0 THEN {t} END"  # a mistyped date is not a Unix time
    month_first = (options.date_order or _detect_date_order(column, needs_inference)) == "mdy"
    parsers.append(f"parse_timestamp_ms({text}, getvariable('time_unit'), {month_first})")
    is_truncated = "false" if options.time_unit else f"regexp_full_match({{t}}, '{_TRUNCATED_NUMBER}')"
    return FieldExpression(
        sql=f"try_cast(round(coalesce({', '.join(parsers)})) AS BIGINT)",
        errors={
            is_truncated: "is a time that lost its last digits; export it in full, or pass --time-unit to accept it",
            "{v} IS NULL AND NOT is_null_marker({t})": "is not a time; pass its format with --time-format",
            f"{{v}} < {min_seconds * 1000}": "is before 1970" if min_seconds == 0 else "is too far in the past",
            f"{{v}} > {MAX_TIMESTAMP * 1000}": "is too far in the future",
        },
    )


def build_expiry_expression(column: StagedColumn) -> FieldExpression:
    """Read an expiry time. A date after `LAST_SECOND`, or a no-expiry marker, gives NULL."""
    timestamp = build_timestamp_expression(column, min_seconds=0)
    is_distant_date = f"{timestamp.sql} > {MAX_TIMESTAMP * 1000} AND coalesce(parse_number({{t}}), 0) < 1e8"
    has_expiry = f"(is_no_expiry_marker({{t}}) OR ({is_distant_date})) IS NOT TRUE"
    return FieldExpression(
        sql=f"CASE WHEN {has_expiry} THEN {timestamp.sql} END",
        errors={f"({condition}) AND {has_expiry}": message for condition, message in timestamp.errors.items()},
    )


def _detect_compact_dates(column: StagedColumn, where: str) -> int | None:
    """Return the digit count of a column of dates such as 20240131, or None for any other column.

    Raises `InputError` for numbers that are more likely to be day numbers, years or year-last dates than seconds.
    """
    compact_ranges = [(1900 * 10 ** (digits - 4), 2100 * 10 ** (digits - 4)) for digits in _COMPACT_DATE_FORMATS]
    ranges = [(20_000, 80_000), (1800, 2100), *compact_ranges]
    conditions = [f"parse_number(t) BETWEEN {minimum} AND {maximum}" for minimum, maximum in ranges]
    conditions.append("parse_number(t) BETWEEN 1e6 AND 32e6 AND parse_number(t) % 1e4 BETWEEN 1970 AND 2100")
    cell, day_fraction, year_fraction, *compact_fractions, year_last_fraction = column.compute_aggregates(
        ", ".join([_FIRST_CELL, *[f"avg(({condition})::INT)" for condition in conditions]]),
        where=f"{where} AND isfinite(parse_number(t))",
    )
    if cell is None:
        return None
    if day_fraction > _DOMINANT_FRACTION:
        raise column.create_error(cell, "could be a spreadsheet's day number or seconds; pass --time-unit excel or s")
    if year_fraction > _DOMINANT_FRACTION:
        raise column.create_error(cell, "could be a year or seconds; pass --time-format %Y or --time-unit s")
    if year_last_fraction > _DOMINANT_FRACTION:
        raise column.create_error(
            cell, "could be a date or seconds; pass --time-format %d%m%Y, %m%d%Y or --time-unit s"
        )
    for digit_count, fraction in zip(_COMPACT_DATE_FORMATS, compact_fractions, strict=True):
        if fraction >= 0.5:
            return digit_count
    return None


def _detect_date_order(column: StagedColumn, where: str) -> str:
    """Return "dmy" or "mdy". Raise `InputError` if the column's dates are ambiguous or inconsistent."""
    first = f"try_cast(regexp_extract(t, '{_DAY_AND_MONTH}', 1) AS INT)"
    second = f"try_cast(regexp_extract(t, '{_DAY_AND_MONTH}', 2) AS INT)"
    has_dots = r"regexp_matches(t, '^\d+\.\d+\.')"  # no locale writes the month first with dots
    conditions = (f"{first} > 12 OR {has_dots}", f"{second} > 12", f"{first} != {second}")
    day_first_cell, month_first_cell, ambiguous_cell = column.compute_aggregates(
        ", ".join(f"{_FIRST_CELL} FILTER ({condition})" for condition in conditions),
        where=f"{where} AND regexp_matches(t, '{_DAY_AND_MONTH}')",
    )
    if day_first_cell and month_first_cell:
        raise column.create_error(
            day_first_cell,
            f"has the day first, but {month_first_cell['t']!r} has the month first; pass --date-order dmy or mdy",
        )
    if ambiguous_cell and not (day_first_cell or month_first_cell):
        raise column.create_error(
            ambiguous_cell, "is an ambiguous date; pass --date-order dmy (day first) or mdy (month first)"
        )
    return "mdy" if month_first_cell else "dmy"
