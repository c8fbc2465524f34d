"""Load files into Redis and build the indexes.

Every row is validated before anything is written. Importing is idempotent.
"""

import time
from argparse import ArgumentParser, Namespace

from feedloom.cli import options
from feedloom.errors import InputError
lazy from feedloom.cli import engine_setup, terminal

STALE_LOG_SECONDS = 7 * 86400  # a log that ends earlier than this before now gets a hint about --now


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    parser.add_argument("--check", action="store_true", help="only check the files; no Redis is needed")
    parser.add_argument("--restore", metavar="DIRECTORY", help="restore the output of `feedloom export`")
    options.add_file_options(parser)


def run_command(args: Namespace) -> None:
    url = None if args.check else options.get_redis_url(args, ", or pass --check to check the files only")
    if args.restore is not None:
        _restore_export(args, url)
        return
    with engine_setup.read_files(args, engine_setup.resolve_config(args, url)) as log:
        if url:
            with engine_setup.open_engine(args, url) as engine:
                engine_setup.import_log(engine, log)
    skipped_summary = f" Skipped {terminal.format_counts({'bad rows': log.skipped})}." if log.skipped else ""
    terminal.print_result(f"{'Imported' if url else 'Checked'} {terminal.format_counts(log.counts)}.{skipped_summary}")
    if url and url.startswith("memory:"):
        terminal.print_note("memory:// keeps nothing after this command; pass a redis:// URL to keep the data.")
    elif url and log.last_moment is not None and log.last_moment < time.time() - STALE_LOG_SECONDS:
        end_time = terminal.format_time(log.last_moment)
        terminal.print_note(
            f"These files end long ago. To see a page as of then, run `feedloom feed` with --now {end_time}"
        )


def _restore_export(args: Namespace, url: str | None) -> None:
    """Restore the export in `args.restore` and build the indexes. If `url` is None, only validate the export."""
    if options.get_file_paths(args):
        raise InputError("give either --restore or files")
    with terminal.show_loading_status():
        from feedloom.operations import Archive, restore
    archive = Archive(args.restore)
    if url:
        with engine_setup.open_engine(args, url) as engine:
            with terminal.show_progress() as progress:
                restore(engine, archive, progress)
            engine_setup.build_indexes(engine)
    origin = f"exported from {archive.manifest.namespace!r} at {terminal.format_time(int(archive.manifest.time))}"
    terminal.print_result(
        f"{'Restored' if url else 'Checked'} {terminal.format_export_counts(archive.manifest.rows)}, {origin}."
    )
