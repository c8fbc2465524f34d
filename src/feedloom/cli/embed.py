"""Embed the items that have no embedding from the configured model.

Run it after setting or changing `model` under [embeddings]. Feeds are served as usual meanwhile.
"""

from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    parser.add_argument(
        "--clear", action="store_true", help="instead, delete every embedding, including those that were supplied"
    )


def run_command(args: Namespace) -> None:
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine:
        if args.clear:
            engine.clear_embeddings()
            terminal.print_result(f"Deleted the embeddings of the namespace {args.namespace!r}.")
        else:
            terminal.print_result(f"Items embedded in the namespace {args.namespace!r}: {engine.embed_items():,}.")
