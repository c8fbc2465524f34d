"""Evaluate configurations offline, by playing a log through the engine.

The engine runs embedded, or with --redis in a temporary namespace that is deleted afterwards. Live data is never read.
"""

import json
import os
import signal
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feedloom.cli import options
lazy from feedloom import ingest
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.replay import Report, tables
lazy from feedloom.replay.tables import TextTable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--config",
        metavar="FILE",
        action="append",
        help="repeat it to compare several; 'built-in' names the built-in one (default: $FEEDLOOM_CONFIG, or that)",
    )
    add("--report", metavar="FILE.html", help="also write a report with charts")
    add("--mode", choices=("ranking", "session", "basket"), help="session also records exposures (default: by surface)")
    add("--from", dest="start", metavar="TIME", help="test from this time (default: the log's last fifth)")
    add("--until", metavar="TIME", help="ignore the records from this time on")
    add("--requests", type=int, default=4000, metavar="N", help="maximum number of requests (default: 4000)")
    add("--builds", type=int, default=5, metavar="N", help="number of index builds in the test window (default: 5)")
    add_shared_arguments(parser)


def add_shared_arguments(parser: ArgumentParser) -> None:
    """Add the options that `replay` and `fit` have in common."""
    add = parser.add_argument
    add("--surface", default="home", help="(default: home)")
    add("--json", action="store_true", help="print JSON")
    add(
        "--target",
        metavar="TYPE",
        nargs="+",
        action="extend",
        default=[],
        help="only these event types make an item relevant",
    )
    add("--limit", type=int, default=10, metavar="N", help="page size (default: 10)")
    add("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    add("--redis", metavar="URL", help="run there, which is faster than embedded; a temporary namespace is used")
    options.add_file_options(parser)


def get_shared_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `replay` and `fit` have in common."""
    return {
        "surface": args.surface,
        "until": parse_time_option(args, args.until, "--until"),
        "targets": args.target,
        "limit": args.limit,
        "requests": args.requests,
        "seed": args.seed,
        "redis": args.redis,
    }


def parse_time_option(args: Namespace, text: str | None, option: str) -> float | None:
    """Parse `text`, the value of `option`, in the time format of the input files. Return Unix seconds."""
    return None if text is None else ingest.parse_timestamp(text, engine_setup.get_read_options(args), option)


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the stack as Ctrl-C does, so that the temporary namespace is deleted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def run_command(args: Namespace) -> None:
    with terminal.show_loading_status():
        from feedloom.replay import as_html, files, replay

    config_names = args.config or [os.environ.get("FEEDLOOM_CONFIG") or "built-in"]
    configs = [None if name == "built-in" else name for name in config_names]
    start = parse_time_option(args, args.start, "--from")
    shared_options = get_shared_options(args)
    if args.report:
        files.check_writable(args.report)
    with interrupt_on_sigterm(), engine_setup.read_files(args, configs[0]) as log, terminal.show_progress() as progress:
        report = replay(
            log, configs, mode=args.mode, start=start, builds=args.builds, progress=progress, **shared_options
        )
    if args.report:
        files.write_atomically({Path(args.report): as_html(report)})
    if args.json:
        print(json.dumps(report.as_dict()))
    else:
        _print_report(report)
    for note in report.notes:
        terminal.print_note(note)
    if args.report:
        terminal.print_note(f"The report is in {args.report}")


def print_table(table: TextTable, title: str = "") -> None:
    if table:
        terminal.print_result(f"\n{title}" if title else "", "bold")
        terminal.print_table(table, numeric=list(table)[1:])


def _print_report(report: Report) -> None:
    terminal.print_result(tables.format_heading(report))
    print_table(tables.build_accuracy_table(report))
    print_table(tables.build_comparison_table(report))
    print_table(tables.build_diversity_table(report))
    print_table(tables.build_session_table(report))
    for result in report.results:
        if not result.baseline:
            print_table(tables.build_nominator_table(result), f"Inside {result.name}")
            print_table(tables.build_funnel_table(result))
