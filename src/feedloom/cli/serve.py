"""Serve the engine, its Predictors and the console over HTTP.

It listens on loopback. Any other address needs an API key, from $FEEDLOOM_API_KEY or --api-key-file. It reloads
the configuration file when it changes, and builds the indexes when they are out of date.
"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from feedloom.cli import options
from feedloom.errors import ConfigError
lazy from feedloom.cli import terminal
lazy from feedloom.streaming.settings import parse_build_interval


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    add_option = parser.add_argument
    add_option("--host", default="127.0.0.1", metavar="ADDRESS", help="the address to listen on (default: 127.0.0.1)")
    add_option("--port", type=int, default=8000, metavar="N", help="(default: 8000)")
    add_option("--workers", type=int, default=1, metavar="N", help="processes, each with its copy of the catalogue")
    add_option("--api-key-file", metavar="FILE", help="API keys, one per line (default: the keys in $FEEDLOOM_API_KEY)")
    add_option(
        "--allow-host", metavar="NAME", action="append", default=[], help="accept this Host too, as behind a proxy"
    )
    add_option("--page-log", metavar="FILE", help="append served pages here, as in pages-%%Y-%%m-%%d.jsonl")
    add_option("--no-console", action="store_true", help="disable the console")
    add_option("--access-log", action="store_true", help="log a line for each request")
    add_option = parser.add_mutually_exclusive_group().add_argument
    add_option("--build-every", default="10m", metavar="TIME", help="such as 90s or 6h (default: 10m)")
    add_option("--no-build", action="store_true", help="disable scheduled builds, as when `feedloom worker` runs them")


def run_command(args: Namespace) -> None:
    url = options.get_redis_url(args)
    with terminal.show_loading_status():
        from feedloom.server.runner import run_server
        from feedloom.server.settings import API_KEY_VARIABLE, ServerSettings

    api_keys = _read_api_keys(args.api_key_file) if args.api_key_file else os.environ.get(API_KEY_VARIABLE, "").split()
    settings = ServerSettings(
        redis=url,
        config=args.config,
        namespace=args.namespace,
        host=args.host,
        port=args.port,
        workers=args.workers,
        api_keys=api_keys,
        allowed_hosts=args.allow_host,
        page_log=args.page_log,
        console=not args.no_console,
        access_log=args.access_log,
        build_every=None if args.no_build else parse_build_interval(args.build_every),
    )
    if url.startswith("memory:"):
        terminal.print_note("memory:// keeps nothing after this command; pass a redis:// URL to keep the data.")
    run_server(settings)


def _read_api_keys(path: str) -> list[str]:
    """Return the whitespace-separated keys in the file `path`. Raises `ConfigError` if it is unreadable or empty."""
    try:
        keys = Path(path).read_text(encoding="utf-8-sig", errors="replace").split()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if not keys:
        raise ConfigError(f"{path} holds no API key")
    return keys
