"""Rebuild the derived indexes: neighbours and counters.

Feeds are served as usual during the build.
"""

import time
from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run on the Dask cluster at, for example, tcp://host:8786"
    )


def run_command(args: Namespace) -> None:
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine:
        start_time = time.perf_counter()
        engine_setup.build_indexes(engine, args.scheduler)
    terminal.print_result(f"Built the namespace {args.namespace!r} in {time.perf_counter() - start_time:.1f} s.")
