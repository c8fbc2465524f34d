"""Show a user's next page, from Redis or directly from files.

The request is a peek: no item is marked as seen.
"""

import json
from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal

JSON_ENTRY_FIELDS = ("id", "score", "sources", "reason", "title", "author")


def add_arguments(parser: ArgumentParser) -> None:
    options.add_request_options(parser)


def run_command(args: Namespace) -> None:
    request = options.get_request_arguments(args)
    with engine_setup.open_request_engine(args) as engine:
        page = engine.feed(**request, peek=True)
        is_unknown_user = args.user is not None and not engine.is_known(args.user)
    if args.json:
        entries = [{name: getattr(entry, name) for name in JSON_ENTRY_FIELDS} for entry in page.entries]
        print(json.dumps({"entries": entries, "degraded": list(page.degraded)}, default=dict))
    elif page.entries:
        terminal.print_entries(page.entries)
    if not page.entries:
        terminal.print_note(
            f"The page is empty: {args.surface!r} has nothing to show. `feedloom why` can trace an item."
        )
    if is_unknown_user:
        terminal.print_note(f"The user {args.user!r} has no events or follows here, so this page is not personal.")
    if page.degraded:
        terminal.print_note(f"These nominators failed and were left out: {', '.join(page.degraded)}.")
