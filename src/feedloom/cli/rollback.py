"""Return to the configuration that was deployed before the current one."""

from argparse import ArgumentParser, Namespace

from feedloom.cli import options
lazy from feedloom.cli import engine_setup, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_expected_version_option(parser)
    options.add_redis_option(parser)


def run_command(args: Namespace) -> None:
    with engine_setup.open_deployment_engine(args) as engine:
        version = engine.rollback(expected_version=args.expected_version)
    target = "the built-in configuration" if version is None else f"version {version}"
    terminal.print_result(f"Rolled the namespace {args.namespace!r} back to {target}.")
