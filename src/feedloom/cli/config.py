"""Check a configuration and print it with every default filled in."""

import sys
from argparse import ArgumentParser, Namespace

lazy from feedloom.cli import terminal
lazy from feedloom.config.toml_writer import format_config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config FILE")


def run_command(args: Namespace) -> None:
    with terminal.show_loading_status():
        from feedloom.engine import compile_config

        config = compile_config(args.file or args.config).dump_config()
    sys.stdout.buffer.write(format_config(config).encode())  # TOML is UTF-8 whatever the locale
