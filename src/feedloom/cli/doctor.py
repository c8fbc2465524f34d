"""Check eviction, persistence and index staleness, and report memory by index.

It is read-only. The exit status is 1 if it finds a problem, and 0 if there are only warnings.
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.operations.health_check import examine, format_bytes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    options.add_redis_option(parser)


def run_command(args: Namespace) -> int:
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine:
        report = examine(engine)
    exit_status = 0 if report.healthy else 1
    if args.json:
        print(json.dumps({"healthy": report.healthy, **asdict(report)}))
        return exit_status
    field_by_heading = {"State": "level", "Server": "server", "Check": "check", "Finding": "message"}
    terminal.print_table(
        {heading: [getattr(finding, name) for finding in report.findings] for heading, name in field_by_heading.items()}
    )
    if report.memory:
        terminal.print_result()
        columns = {
            "Index": list(report.memory),
            "Keys": [f"{usage['keys']:,}" for usage in report.memory.values()],
            "Memory": [format_bytes(usage["bytes"]) for usage in report.memory.values()],
        }
        terminal.print_table(columns, numeric=("Keys", "Memory"))
    if report.sampled:
        terminal.print_note("The sizes of user data are estimated from a sample of the keys.")
    return exit_status
