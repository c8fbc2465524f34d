"""Prints results to standard output, and progress and notes to standard error. Text is never parsed as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from feedloom.cli.escaping import escape_control_characters
lazy from feedloom.engine import Entry

PIPED_OUTPUT_WIDTH = 10_000  # wide enough that a table row is never wrapped
MAX_TITLE_WIDTH = 80
_NOUN_BY_EXPORT_TABLE = {
    "items": "items",
    "events": "events",
    "follows": "follows",
    "baskets": "basket rows",
    "exposures": "exposure filters",
}


def print_result(text: str = "", style: str = "") -> None:
    """Print `text` to standard output in the rich `style`."""
    _create_console().print(Text(escape_control_characters(text, keep_newlines=True), style))


def print_note(text: str) -> None:
    """Print a warning or hint to standard error."""
    _create_console(stderr=True).print(
        Text(escape_control_characters(text, keep_newlines=True), "yellow"), soft_wrap=True
    )


@contextmanager
def show_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback `(stage, completed, total)` that draws a progress bar on a terminal. `total` is 0 if unknown."""
    console = _create_console(stderr=True)
    columns = (
        SpinnerColumn("line"),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[count_text]}"),
        TimeElapsedColumn(),
    )
    if not console.is_terminal:
        yield lambda stage, completed, total: None
        return
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress_display:

        def report_progress(stage: str, completed: int, total: int) -> None:
            if progress_display.tasks and progress_display.tasks[0].description != stage:
                progress_display.remove_task(progress_display.task_ids[0])
            task = (
                progress_display.task_ids[0]
                if progress_display.tasks
                else progress_display.add_task(stage, total=None, count_text="")
            )
            count_text = _format_progress_count(completed, total)
            progress_display.update(task, completed=completed, total=total or None, count_text=count_text)

        yield report_progress


@contextmanager
def show_loading_status() -> Iterator[None]:
    """Show a status line while the block imports the engine."""
    with show_progress() as report_progress:
        report_progress("Loading the engine", 0, 0)
        yield


def print_table(columns: Mapping[str, Sequence[str]], numeric: Iterable[str] = ()) -> None:
    """Print `columns` (heading to cells), omitting empty columns. The `numeric` headings are right-aligned."""
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    numeric_headings = set(numeric)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in columns:
        table.add_column(Text(heading), justify="right" if heading in numeric_headings else "left", overflow="fold")
    for row in zip(*columns.values(), strict=True):
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    _create_console().print(table)


def print_entries(entries: Sequence[Entry], **extra_columns: Sequence[str]) -> None:
    """Print a page as a table. `extra_columns` adds columns, or replaces those with the same heading."""
    columns = {
        "#": [str(position) for position in range(1, len(entries) + 1)],
        "Item": [entry.id for entry in entries],
        "Title": [_truncate_title(entry.title or "") for entry in entries],
        "Author": [entry.author or "" for entry in entries],
        "Score": [f"{entry.score:.3f}" for entry in entries],
        "Reason": [entry.reason for entry in entries],
        "Sources": [", ".join(entry.sources) for entry in entries],
    }
    print_table({**columns, **extra_columns}, numeric=("#", "Score"))


def format_time(seconds: float) -> str:
    """Return Unix time `seconds` in ISO 8601, in UTC."""
    return (datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)).isoformat().replace("+00:00", "Z")


def format_counts(counts: Mapping[str, int]) -> str:
    """Return text such as "2 items, 1 follow and 3,000 events". The keys of `counts` are plural nouns."""
    phrases = [f"{count:,} {noun.removesuffix('s') if count == 1 else noun}" for noun, count in counts.items()]
    if len(phrases) == 1:
        return phrases[0]
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def format_export_counts(row_counts: Mapping[str, int]) -> str:
    """Return a summary of an export's row counts, which are keyed by table name."""
    return format_counts({noun: row_counts[table] for table, noun in _NOUN_BY_EXPORT_TABLE.items()})


def _format_progress_count(completed: int, total: int) -> str:
    if total:
        return f"{completed:,} of {total:,}"
    return f"{completed:,}" if completed else ""


def _truncate_title(title: str) -> str:
    return title if len(title) <= MAX_TITLE_WIDTH else title[: MAX_TITLE_WIDTH - 3] + "..."


def _create_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(stderr=stderr, width=None if stream.isatty() else PIPED_OUTPUT_WIDTH)
