"""Convert staged text to typed rows in the table of its input kind, and collect the errors of invalid rows."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import duckdb

from feedloom.config.events import RATING
from feedloom.errors import suggest_name
from feedloom.ingest import fields
from feedloom.ingest.columns import REQUIRED_FIELDS, ColumnMapping
from feedloom.ingest.embeddings import build_embedding_expression
from feedloom.ingest.fields import FieldExpression, StagedColumn
from feedloom.ingest.options import Reading
from feedloom.ingest.staging import StagedTable
from feedloom.records import DEFAULT_EVENT_TYPE, MAX_LABELS, MAX_TIMESTAMP

MAX_REPORTED_ERRORS = 10

_NUMBER_RANGES = {"lat": (-90, 90), "lon": (-180, 180), "quality": (0, 1)}


class RowRule(NamedTuple):
    """A row is invalid if the SQL `condition` is true. `column` is None for a rule about the whole row."""

    condition: str
    column: StagedColumn | None
    message: str


@dataclass
class RowErrors:
    """The number of invalid rows, and the error messages of the first ones."""

    row_count: int = 0
    messages: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = self.messages[:MAX_REPORTED_ERRORS]
        if self.row_count > len(lines):
            lines.append(f"and {self.row_count - len(lines):,} more")
        return "\n".join(f"  {line}" for line in lines)


@dataclass(frozen=True)
class RowValidator:
    """Validates staged tables, and accumulates their errors in `errors`."""

    db: duckdb.DuckDBPyConnection
    options: Reading
    event_types: Collection[str]
    errors: RowErrors = field(default_factory=RowErrors)

    def insert_valid_rows(self, kind: str, source_index: int, table: StagedTable, mapping: ColumnMapping) -> None:
        """Insert the valid rows of `staged` into the table `kind`, and add the invalid ones to `errors`."""
        attribute_indices = {f"attribute{i}": index for i, index in enumerate(mapping.attributes.values())}
        columns = {
            name: StagedColumn(db=self.db, table=table, index=index, options=self.options)
            for name, index in (mapping.fields | attribute_indices).items()
        }
        expressions = {name: self._build_expression(kind, name, column) for name, column in columns.items()}
        rules = [RowRule(condition="parse_error IS NOT NULL", column=None, message="")]
        for name, expression in expressions.items():
            for condition, message in expression.errors.items():
                rules.append(RowRule(condition=_bind_field(condition, name), column=columns[name], message=message))
        rules += _build_cross_field_rules(columns, mapping)

        texts = ", ".join(f"{column.sql_name} AS t_{name}" for name, column in columns.items())
        values = ", ".join(f"{_bind_field(value.sql, name)} AS v_{name}" for name, value in expressions.items())
        rule_cases = " ".join(f"WHEN {rule.condition} THEN {index}" for index, rule in enumerate(rules))
        outputs = [f'{sql} AS "{name}"' for name, sql in _get_output_expressions(mapping).items()]
        if attribute_indices:
            outputs.append(f"[{', '.join(f'v_{name}' for name in attribute_indices)}] AS attributes")
        is_blank_row = " AND ".join(f"is_blank(c{index})" for index in range(len(table.header)))
        self.db.execute(f"""
            INSERT INTO {kind} BY NAME
            SELECT {source_index} AS source, line, CASE {rule_cases} END AS failed_rule, {", ".join(outputs)}
            FROM (SELECT *, {values} FROM (SELECT *, {texts} FROM staged))
            WHERE parse_error IS NOT NULL OR NOT ({is_blank_row})
        """)
        self._remove_invalid_rows(kind, table, rules)

    def _remove_invalid_rows(self, kind: str, table: StagedTable, rules: list[RowRule]) -> None:
        """Delete and count the rows that failed a rule, and record one message per distinct rule and cell text."""
        text_cases = " ".join(f"WHEN {i} THEN {rule.column.sql_name}" for i, rule in enumerate(rules) if rule.column)
        failures = self.db.execute(f"""
            SELECT min(line), failed_rule, coalesce(CASE failed_rule {text_cases} END, parse_error)
            FROM (SELECT line, failed_rule FROM {kind} WHERE failed_rule IS NOT NULL) JOIN staged USING (line)
            GROUP BY 2, 3 ORDER BY 1 LIMIT {MAX_REPORTED_ERRORS}""").fetchall()
        self.errors.messages += [self._format_error(table, line, rules[index], text) for line, index, text in failures]
        self.errors.row_count += self.db.execute(f"DELETE FROM {kind} WHERE failed_rule IS NOT NULL").fetchall()[0][0]

    def _build_expression(self, kind: str, name: str, column: StagedColumn) -> FieldExpression:
        match name:
            case "user" | "item" | "author" | "basket":
                return fields.build_id_expression(column, required=name in REQUIRED_FIELDS[kind])
            case "original":
                return fields.build_original_expression(column)
            case "expires":
                return fields.build_expiry_expression(column)
            case "time":
                return fields.build_timestamp_expression(column, min_seconds=0)
            case "created":
                return fields.build_timestamp_expression(column, min_seconds=-MAX_TIMESTAMP * 20)
            case "type":
                return fields.build_event_type_expression(column, self.event_types)
            case "lat" | "lon" | "quality":
                return fields.build_number_expression(*_NUMBER_RANGES[name])
            case "value" | "rating":
                return fields.build_value_expression()
            case "title":
                return fields.build_title_expression()
            case "embedding":
                return build_embedding_expression(column)
            case "text":
                return fields.build_text_expression()
            case _:
                return fields.build_labels_expression(column)

    def _format_error(self, table: StagedTable, line: int, rule: RowRule, text: str | None) -> str:
        if rule.column is None:
            return f"{table.format_location(line)}: the row {text}"
        excerpt = "the value"
        if text is not None:
            excerpt = repr(text if len(text) <= 60 else text[:60] + "…")
        message = f"{table.format_location(line, rule.column.index)}: {excerpt} {rule.message}"
        if rule.message == fields.UNKNOWN_TYPE_MESSAGE:
            return f"{message}; {suggest_name(text, self.event_types)}"
        return message


def _get_output_expressions(mapping: ColumnMapping) -> dict[str, str]:
    """Return the SQL for each column of the target table. A rating is an event's value, and sets its default type."""
    outputs = {name: f"v_{name}" for name in mapping.fields}
    if outputs.pop(RATING, None):
        is_untyped = "t_type IS NULL" if "type" in outputs else "true"
        stated_type = outputs.get("type", f"'{DEFAULT_EVENT_TYPE}'")
        outputs["type"] = f"CASE WHEN {is_untyped} AND v_rating IS NOT NULL THEN '{RATING}' ELSE {stated_type} END"
        outputs["value"] = f"coalesce(v_rating, {outputs.get('value', 'NULL')})"
    return outputs


def _bind_field(template: str, name: str) -> str:
    """Replace the placeholders of a `FieldExpression` with the text and value columns of the field `name`."""
    return template.replace("{t}", f"t_{name}").replace("{v}", f"v_{name}")


def _build_cross_field_rules(columns: dict[str, StagedColumn], mapping: ColumnMapping) -> Iterator[RowRule]:
    """Yield the rules that involve more than one field."""
    for name, other_name, description in (("lat", "lon", "longitude"), ("lon", "lat", "latitude")):
        if name in columns:
            other_is_missing = f"v_{other_name} IS NULL" if other_name in columns else "true"
            yield RowRule(
                condition=f"v_{name} IS NOT NULL AND {other_is_missing}",
                column=columns[name],
                message=f"has no {description} in its row",
            )
    if "original" in columns:
        yield RowRule(
            condition="v_original = v_item", column=columns["original"], message="is the item itself; leave it empty"
        )
    if list_fields := [name for name in columns if name == "tags" or name not in mapping.fields]:
        label_count = " + ".join(f"len(v_{name})" for name in list_fields)
        yield RowRule(
            condition=f"{label_count} > {MAX_LABELS}",
            column=columns[list_fields[0]],
            message=f"gives the item more than {MAX_LABELS} tags and attribute values",
        )
