"""The `feedloom` command.

Each subcommand is a module with `add_arguments(parser)` and `run_command(args)`, listed in COMMANDS. It imports slow or
optional modules lazily, so that `--help` is fast and needs no extra.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
lazy from importlib.metadata import version

from feedloom.cli.escaping import escape_control_characters
from feedloom.cli.kernel_loading import compile_in_parallel
from feedloom.cli.options import add_common_options
from feedloom.errors import FeedloomError
from feedloom.kernels.compilation import defer_kernels

COMMANDS = {
    "demo": "feedloom.cli.demo",
    "import": "feedloom.cli.import_data",
    "import-predictor": "feedloom.cli.import_predictor",
    "build": "feedloom.cli.build",
    "embed": "feedloom.cli.embed",
    "export": "feedloom.cli.export",
    "doctor": "feedloom.cli.doctor",
    "feed": "feedloom.cli.feed",
    "why": "feedloom.cli.why",
    "report": "feedloom.cli.report",
    "config": "feedloom.cli.config",
    "deploy": "feedloom.cli.deploy",
    "rollback": "feedloom.cli.rollback",
    "replay": "feedloom.cli.replay",
    "fit": "feedloom.cli.fit",
    "refit": "feedloom.cli.refit",
    "serve": "feedloom.cli.serve",
    "worker": "feedloom.cli.worker",
    "compile": "feedloom.cli.compile",
}
# The extra that installs each optional package.
EXTRAS = dict.fromkeys(("duckdb", "fakeredis", "jinja2", "lupa", "rich", "tomlkit"), "cli")
EXTRAS |= dict.fromkeys(("fastapi", "starlette", "uvicorn", "prometheus_client"), "server")
EXTRAS |= dict.fromkeys(("lightgbm", "optuna"), "fit")
EXTRAS |= {"confluent_kafka": "kafka"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status: 0 on success, 1 on error. A usage error exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal's encoding may lack a title's characters
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    # A command that serves loads its kernels at import, so that no request waits for one.
    is_serving = args.command in ("serve", "worker") or getattr(args, "serve", False)
    try:
        with compile_in_parallel(getattr(args, "jobs", None)), nullcontext() if is_serving else defer_kernels():
            status: int | None = args.run_command(args)
        sys.stdout.flush()
    except FeedloomError as error:
        return _report_error(str(error))
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        extra = EXTRAS.get(package)
        if extra is None:
            raise
        return _report_error(f"`{args.command}` needs {package}; install it with: pip install 'feedloom[{extra}]'")
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
    except BrokenPipeError:  # the downstream process, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    return status or 0


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. Each subcommand's help text is its module's docstring."""
    parser = argparse.ArgumentParser(
        prog="feedloom", description="Decides what a feed shows next.", epilog="Start with: feedloom demo"
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module_name in COMMANDS.items():
        module = import_module(module_name)
        description = module.__doc__ or ""
        subparser = subparsers.add_parser(
            name, help=description.partition("\n")[0], description=description, allow_abbrev=False
        )
        subparser.set_defaults(run_command=module.run_command)
        module.add_arguments(subparser)
        add_common_options(subparser)
    return parser


class _VersionAction(argparse.Action):
    """Like argparse's `version` action, but reads the package metadata only when the option is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"feedloom {version('feedloom')}")
        parser.exit()


def _report_error(message: str) -> int:
    """Print `message` to standard error and return exit status 1."""
    print(f"feedloom: {escape_control_characters(message, keep_newlines=True)}", file=sys.stderr)
    return 1
