"""Creates a validated log and an engine from a command's options. It is slow to import, so import it lazily."""

import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from feedloom import config, ingest
from feedloom.cli import options, terminal
from feedloom.errors import InputError, suggest_name
lazy from feedloom.engine import Engine

FILE_FLAGS = ", ".join(f"--{kind}" for kind in options.COLUMNS_BY_FILE_KIND)


def get_read_options(args: Namespace) -> ingest.Reading:
    """Return the parsing options for input files."""
    return ingest.Reading(
        columns=dict(args.column),
        event_types=dict(args.event_type),
        attributes=args.attribute,
        headers={kind: names.split(",") for kind, names in args.header},
        delimiter=args.delimiter,
        quoting=args.quoting,
        tag_separator=args.tag_separator,
        encoding=args.encoding,
        date_order=args.date_order,
        time_unit=args.time_unit,
        time_format=args.time_format,
        timezone=args.timezone,
        verbatim_ids=args.verbatim_ids,
        skip_bad_rows=args.skip_bad_rows,
        embeddings=args.embeddings,
    )


def read_files(args: Namespace, config_source: config.ConfigSource) -> ingest.Log:
    """Read the input files, validate them against the event types in `config_source`, and print the log's notes."""
    file_paths = options.get_file_paths(args)
    if not file_paths:
        raise InputError(f"`{args.command}` needs files: pass any of {FILE_FLAGS}")
    with terminal.show_progress() as progress:
        log = ingest.read(**file_paths, reading=get_read_options(args), config=config_source, progress=progress)
    for note in log.notes:
        terminal.print_note(note)
    return log


def open_engine(args: Namespace, url: str, now: float | None = None) -> Engine:
    """Return an engine on `url`. If `now` is set, its clock is fixed at that Unix time."""
    with terminal.show_loading_status():
        return Engine(
            url, config=args.config, namespace=args.namespace, clock=time.time if now is None else lambda: now
        )


def open_deployment_engine(args: Namespace) -> Engine:
    """Return an engine that changes deployments. It has its own configuration, so it loads none of them."""
    url = options.get_redis_url(args)
    if url.startswith("memory:"):
        raise InputError(f"memory:// keeps nothing after `{args.command}` ends; pass a redis:// URL")
    with terminal.show_loading_status():
        return Engine(url, config={}, namespace=args.namespace)


def resolve_config(args: Namespace, url: str | None) -> config.ConfigSource:
    """Return `--config`, or else the configuration that is deployed at `url`, or else None."""
    if args.config or url is None:
        return cast(str | None, args.config)
    with open_engine(args, url) as engine:
        return engine.get_deployed_config()


def import_log(engine: Engine, log: ingest.Log, until: float | None = None) -> None:
    """Write `log` to `engine`, up to Unix time `until`, and build the indexes."""
    engine.executor.run(engine.service.follower.update())
    retention_seconds = engine.config.retention.events
    if retention_seconds and (
        expired_count := log.count("events", until=engine.service.runtime.now() - retention_seconds)
    ):
        terminal.print_note(
            f"Events that are undated or older than [retention] events, and so are not kept: {expired_count:,}."
        )
    with terminal.show_progress() as progress:
        ingest.load(log, engine, until=until, progress=progress)
    build_indexes(engine)


def build_indexes(engine: Engine, scheduler: str | None = None) -> None:
    """Run a build with a progress bar."""
    with terminal.show_progress() as progress:
        engine.build(
            progress=lambda stage, completed, total: progress(f"Building: {stage}", completed, total),
            scheduler=scheduler,
        )


@contextmanager
def open_request_engine(args: Namespace) -> Iterator[Engine]:
    """Yield an engine on `--redis`, or an in-memory engine loaded with the input files up to `--now`."""
    now = None if args.now is None else ingest.parse_timestamp(args.now, get_read_options(args), "--now")
    if not options.get_file_paths(args):
        url = options.get_redis_url(args, f", or pass files with any of {FILE_FLAGS}")
        with open_engine(args, url, now) as engine:
            yield engine
        return
    surfaces = config.load(args.config).surfaces  # report a mistyped surface before the slow import
    if args.surface not in surfaces:
        raise InputError(f"there is no surface {args.surface!r}; {suggest_name(args.surface, surfaces)}")
    if args.redis:
        raise InputError("give either --redis or files; to put files into Redis, run `feedloom import`")
    with read_files(args, args.config) as log:
        default_time = max(log.last_moment or 0, 0)
        if log.last_moment is None and any(item.expires for item in log.items()):
            default_time = time.time()
        with open_engine(args, "memory://", default_time if now is None else now) as engine:
            import_log(engine, log, until=now)
            yield engine
