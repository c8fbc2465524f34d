"""Fit a surface to the log in Redis, and deploy it as the variant "refit" if it wins on later data.

It replaces its own earlier variant, and skips a surface that has an experiment of yours. `feedloom worker
--refit-every` runs it on a schedule.
"""

from argparse import ArgumentParser, Namespace

from feedloom.cli import fit, options, replay
lazy from feedloom.cli import engine_setup, terminal


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    parser.add_argument("--surface", default="home", help="(default: home)")
    fit.add_training_arguments(parser)


def run_command(args: Namespace) -> None:
    url = options.get_redis_url(args)
    with terminal.show_loading_status():
        from feedloom.operations import read_log
        from feedloom.replay import refit_surface

    with replay.interrupt_on_sigterm(), engine_setup.open_engine(args, url) as engine:
        result = refit_surface(
            engine,
            lambda: read_log(engine, args.surface),
            args.surface,
            requests=args.requests,
            redis=args.simulation_redis,
            **fit.get_training_options(args),
        )
    terminal.print_result(result.message)
