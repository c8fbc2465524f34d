"""Export the source data and the exposure filters to a directory.

Feeds are served as usual during the export. `feedloom import --restore DIRECTORY` restores it.
"""

from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.operations import export
lazy from feedloom.storage.eviction import suspend_eviction_check


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIRECTORY", required=True, help="a new or empty directory")
    options.add_redis_option(parser)


def run_command(args: Namespace) -> None:
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine, terminal.show_progress() as progress:
        with suspend_eviction_check():  # an export is how data leaves a Redis that may evict it
            engine.executor.run(engine.service.follower.update(report=False))
        row_counts = export(engine, args.out, progress)
    terminal.print_result(f"Exported {terminal.format_export_counts(row_counts)} to {args.out}.")
    if engine.config.predictors:
        terminal.print_note(
            "Predictors belong to no namespace and are not in the export; Redis's own snapshots cover them."
        )
