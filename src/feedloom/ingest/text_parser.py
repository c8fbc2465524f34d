"""Parse delimited text and JSON Lines into rows with line numbers.

DuckDB's sniffer detects the quoting style, and the `csv` module splits the rows. DuckDB's reader counts rows instead of
lines, rejects or misreads mixed line endings and spaces before a quote, and drops a backslash that escapes nothing.
Its sniffer cannot find the header or the delimiter here: it takes a title of the table's width for the header, does not
try "::", and splits at the separator of a list column if the file has no header.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, dropwhile, islice, repeat
from pathlib import Path

import duckdb

from feedloom.errors import InputError
from feedloom.ingest.columns import HeaderScore, score_header
from feedloom.ingest.options import Reading
from feedloom.ingest.record_parser import ParsedTable, Row, decode_json_line, parse_records

DELIMITERS = (",", ";", "\t", "|", "::")
HEADER_SEARCH_LINES = 50
QUOTING_SAMPLE_CHARACTERS = 1 << 20

_UNIT_SEPARATOR = "\x1f"  # replaces a multi-character delimiter, which the csv module does not support
_BACKSLASH_SEQUENCE = re.compile(r'(\\["\\])|\\')
_QUOTING_ADVICE = r"pass --quoting backslash if quotes are escaped as \", or --quoting none if values are not quoted"


@dataclass(frozen=True)
class TextParser:
    """Parses the text files of one input kind."""

    db: duckdb.DuckDBPyConnection
    temporary_directory: Path
    kind: str
    options: Reading

    def parse_lines(self, source_name: str, lines: Iterator[str]) -> ParsedTable:
        """Detect the format of `lines` and return their header and rows."""
        lines = map(str.removeprefix, lines, repeat("\ufeff"))  # concatenated files have a BOM on several lines
        first_lines = list(islice(lines, HEADER_SEARCH_LINES))
        first_content = next((line.strip() for line in first_lines if _is_content(line)), "")
        if not first_content and not "".join(first_lines).strip():
            raise InputError(f"{source_name} is empty")
        if "\0" in first_content:
            raise InputError(
                f"{source_name} contains NUL bytes: if it is text, name its encoding, as in --encoding utf-16-le"
            )
        if first_content in ("[", "{") or first_content.replace(" ", "").startswith("[{"):
            raise InputError(f"{source_name} is one JSON document; write it as JSON Lines, with one object per line")
        if first_content.startswith("{"):
            numbered_lines = enumerate(chain(first_lines, lines), 1)
            records = ((number, decode_json_line(line)) for number, line in numbered_lines if _is_content(line))
            return parse_records(f"{source_name}, line", records)

        delimiters = [self.options.delimiter] if self.options.delimiter else DELIMITERS
        if header := list(self.options.headers.get(self.kind, ())):
            data_lines = list(dropwhile(lambda line: line.startswith(("# ", "#\t")), first_lines))
            delimiter = _detect_delimiter(data_lines, delimiters, len(header))
        else:
            header_index, delimiter = _find_header(first_lines, delimiters, self._score_header)
            header = _split_line(first_lines[header_index], delimiter)
            data_lines = first_lines[header_index + 1 :]
        skipped_count = len(first_lines) - len(data_lines)
        lines = chain(data_lines, lines)
        sample = _take_sample(lines)
        quoting = self.options.quoting or self._detect_quoting(first_lines[:skipped_count], sample, delimiter)
        rows = _parse_delimited(source_name, chain(sample, lines), delimiter, quoting, header, skipped_count)
        return ParsedTable(header=header, rows=rows)

    def _score_header(self, cells: Sequence[str]) -> HeaderScore:
        return score_header(cells, self.kind, self.options)

    def _detect_quoting(self, header_lines: list[str], sample: list[str], delimiter: str) -> str:
        """Return the quoting style of the data lines in `sample`. It is "double" unless they contradict that."""
        text = "".join(line.rstrip("\r\n") + "\n" for line in sample)
        # Comma-separated values need quotes. Tab-separated ones often have none, unless the file shows otherwise.
        may_be_unquoted = (
            delimiter not in (",", ";")
            and any('"' in line and not _split_line(line, delimiter, strict=True) for line in sample)
            and not re.search(r'\w""|""\w', text)
            and not any('"' in line for line in header_lines[-1:])
        )
        if not may_be_unquoted and '\\"' not in text:
            return "double"
        path = self.temporary_directory / "sample.csv"
        path.write_text(text, encoding="utf-8", newline="")
        query = "SELECT Quote, Escape FROM sniff_csv(?, delim = ?, header = false, skip = 0, all_varchar = true)"
        try:
            quote, escape = self.db.execute(query, [str(path), delimiter]).fetchall()[0]
        except duckdb.Error:  # no dialect fits; the rows that are invalid are reported individually
            return "double"
        if quote == '"':
            return "backslash" if escape == "\\" else "double"
        return "none" if may_be_unquoted else "double"


def _take_sample(lines: Iterator[str]) -> list[str]:
    """Consume and return the lines that contain the next `QUOTING_SAMPLE_CHARACTERS` characters."""
    sample = []
    character_count = 0
    for line in lines:
        sample.append(line)
        character_count += len(line)
        if character_count >= QUOTING_SAMPLE_CHARACTERS:
            break
    return sample


def _detect_delimiter(lines: list[str], delimiters: Sequence[str], column_count: int) -> str:
    """Return the delimiter that splits the most `lines` into `column_count` cells, or else into several."""

    def count_matches(delimiter: str) -> tuple[int, int]:
        widths = [len(_split_line(line, delimiter)) for line in lines]
        return widths.count(column_count), sum(width > 1 for width in widths)

    return max(delimiters, key=count_matches)


def _find_header(
    lines: list[str], delimiters: Sequence[str], score_cells: Callable[[Sequence[str]], HeaderScore]
) -> tuple[int, str]:
    """Return the index and delimiter of the line that names the most fields, unless it is data under another header."""
    candidates = (
        (index, delimiter, _split_line(line, delimiter)) for index, line in enumerate(lines) for delimiter in delimiters
    )
    best_index, delimiter, best_cells = max(
        candidates, key=lambda candidate: (score_cells(candidate[2]).field_count, len(candidate[2]) > 1)
    )
    rows = [_split_line(line, delimiter) for line in lines]
    earlier_indices = [index for index in range(best_index) if len(rows[index]) >= len(best_cells) > 1]
    for index in earlier_indices:
        if score_cells(rows[index]).has_required_fields:
            return index, delimiter
    # A value such as "video" is also a field alias, but a value recurs further down its column.
    aliases = {(index, cell) for index, cell in enumerate(best_cells) if score_cells([cell]).field_count}
    later_rows = (row for row in rows[best_index + 1 :] if _normalise_cells(row) != _normalise_cells(best_cells))
    if earlier_indices and any(aliases & set(enumerate(row)) for row in later_rows):
        return earlier_indices[0], delimiter
    return best_index, delimiter


def _normalise_cells(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _is_content(line: str) -> bool:
    """Return whether `line` is not blank, a comment or a code fence."""
    text = line.lstrip()
    return bool(text) and not text.startswith(("#", "//", "```"))


def _split_line(line: str, delimiter: str, strict: bool = False) -> list[str]:
    """Return the cells of one line without trailing blank ones, or an empty list if it cannot be parsed.

    With `strict`, a stray or unclosed quote is a parse error.
    """
    if len(delimiter) > 1:
        line = line.replace(delimiter, _UNIT_SEPARATOR)
        delimiter = _UNIT_SEPARATOR
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=strict))
    except csv.Error:
        return []
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _contains_rows(cells: list[str], extra_line_count: int) -> bool:
    """Return whether a multi-line TSV row has the tabs of whole rows, as when two literal quotes pair up."""
    return "".join(cells).count("\t") == extra_line_count * (len(cells) - 1) > 0


def _parse_delimited(
    source_name: str, lines: Iterable[str], delimiter: str, quoting: str, header: list[str], skipped_count: int
) -> Iterator[Row]:
    """Yield the rows of `lines`, which follow `skipped_count` lines of the file. Repeated headers are omitted."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))  # an unused column may contain whole articles
    if quoting == "backslash":  # the csv module would drop the backslash of \N or C:\temp
        lines = (_BACKSLASH_SEQUENCE.sub(lambda match: match[1] or r"\\", line) for line in lines)
    is_multi_character = len(delimiter) > 1
    if is_multi_character:
        lines = (line.replace(delimiter, _UNIT_SEPARATOR) for line in lines)
    reader = csv.reader(
        lines,
        delimiter=_UNIT_SEPARATOR if is_multi_character else delimiter,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
        skipinitialspace=True,
        strict=True,
    )
    width = len(header)
    header_names = _normalise_cells(header)
    line = skipped_count + 1
    while True:
        try:
            for cells in reader:
                last_line = skipped_count + reader.line_num
                if len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
                    del cells[width:]
                    if is_multi_character:
                        cells[:] = [cell.replace(_UNIT_SEPARATOR, delimiter) for cell in cells]
                    if delimiter == "\t" and last_line > line and _contains_rows(cells, last_line - line):
                        yield line, f"has a quote that spans the next {last_line - line:,} rows; {_QUOTING_ADVICE}"
                    elif cells[0].strip().casefold() != header_names[0] or _normalise_cells(cells) != header_names:
                        yield line, None, *cells
                elif "".join(cells).strip().strip("`-=+"):  # not a blank line, a horizontal rule or a code fence
                    message = f"has {len(cells)} value{'s' * (len(cells) > 1)}, but the header has {width}"
                    has_escape = quoting == "double" and any(cell.endswith("\\") for cell in cells)
                    yield line, f"{message}; {_QUOTING_ADVICE}" if has_escape else message
                line = last_line + 1
            return
        except csv.Error:
            if skipped_count + reader.line_num > line:  # the value has consumed other rows, so it cannot be skipped
                raise InputError(
                    f"{source_name}, line {line}: a quote opens here and is not closed; {_QUOTING_ADVICE}"
                ) from None
            yield line, f'has a stray quote; quote the value and write each quote in it as "", or {_QUOTING_ADVICE}'
            line += 1
