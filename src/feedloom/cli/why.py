"""Explain why an item is on a user's next page, or which stage rejected it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_request_options(parser)
    parser.add_argument("item", metavar="ITEM", help="the item's id")


def run_command(args: Namespace) -> None:
    request = options.get_request_arguments(args)
    with engine_setup.open_request_engine(args) as engine:
        explanation = engine.why(item=args.item, **request)
    if args.json:
        print(json.dumps(asdict(explanation) | {"explanation": str(explanation)}))
    else:
        terminal.print_result(str(explanation))
