"""Check a configuration, and store it with its models in Redis.

Every engine, server and worker that has no configuration of its own follows it within seconds.
"""

from argparse import ArgumentParser, Namespace

from feedloom.cli import options
from feedloom.errors import InputError
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.engine import Engine


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the same as --config FILE")
    parser.add_argument("--list", action="store_true", help="only list the stored versions, newest first")
    options.add_expected_version_option(parser)
    options.add_redis_option(parser)


def run_command(args: Namespace) -> None:
    path = args.file or args.config
    if args.list and (args.file or args.expected_version is not None):
        raise InputError("--list takes no FILE and no --expected-version")
    if not args.list and not path:
        raise InputError("`deploy` needs a configuration: pass FILE, or --list to see the stored versions")
    with engine_setup.open_deployment_engine(args) as engine:
        if args.list:
            _print_deployments(engine)
        else:
            version = engine.deploy(path, expected_version=args.expected_version)
            terminal.print_result(f"Deployed version {version} to the namespace {args.namespace!r}.")


def _print_deployments(engine: Engine) -> None:
    deployments = engine.list_deployments()
    if not deployments:
        terminal.print_result("Nothing is deployed.")
        return
    columns = {
        "Version": [deployment.version for deployment in deployments],
        "Deployed": [terminal.format_time(int(deployment.time)) for deployment in deployments],
        "State": ["current"] + [""] * (len(deployments) - 1),
    }
    terminal.print_table(columns)
