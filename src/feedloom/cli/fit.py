"""Tune a surface's nominators and train its ranker on a log.

By default the last fifth of the input files is held out, so that `feedloom replay` can test the result on it.
"""

import json
import shlex
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from feedloom.cli import options, replay
from feedloom.errors import InputError
lazy from feedloom import ingest
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.config import ConfigSource
lazy from feedloom.operations import read_log

_CHOICE_MESSAGES = {
    "given": "Neither tuning nor a learned ranker clearly beat the given surface, so it is kept.",
    "tuned": "The tuned blend is kept: no learned ranker was clearly better.",
    "learned": "The learned ranker is kept.",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", metavar="DIR", default="fitted", help="output directory for feed.toml and its model (default: fitted)")
    add("--from-redis", action="store_true", help="read the whole log, and the deployed configuration, from --redis")
    add("--until", metavar="TIME", help="fit to the log before this time (default: all but the files' last fifth)")
    add("--as-variant", metavar="NAME", help="keep the surface, and add the result to it as a variant")
    add_training_arguments(parser)
    replay.add_shared_arguments(parser)


def add_training_arguments(parser: ArgumentParser) -> None:
    """Add the options that `fit` and `refit` have in common."""
    add = parser.add_argument
    add(
        "--objective",
        metavar="TYPE=WEIGHT,...",
        type=_parse_objectives,
        action="extend",
        help="rank by a weighted sum of these events' probabilities, as in click=1,like=3,dislike=-5",
    )
    add("--traffic", type=float, metavar="PERCENT", help="the new variant's share of users (default: 10)")
    add("--feature", metavar="NAME", action="append", default=[], help="add a registered feature to the ranker")
    add("--no-new-nominators", action="store_true", help="tune only the nominators that the surface has")
    add(
        "--requests", type=int, default=16_000, metavar="N", help="maximum number of training requests (default: 16000)"
    )
    add("--trials", type=int, default=150, metavar="N", help="number of hyperparameter trials (default: 150)")
    add("--simulation-redis", metavar="URL", help="play the log there, in a temporary namespace, which is faster")


def get_training_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `fit` and `refit` have in common."""
    return {
        "objectives": dict(args.objective) if args.objective else None,
        "traffic": args.traffic,
        "features": args.feature,
        "new_nominators": not args.no_new_nominators,
        "trials": args.trials,
    }


def _parse_objectives(text: str) -> list[tuple[str, float]]:
    pairs = []
    for entry in text.split(","):
        name, separator, weight = entry.partition("=")
        try:
            pairs.append((name.strip(), float(weight) if separator else 1.0))
        except ValueError:
            raise ArgumentTypeError(f"{entry!r} is not TYPE=WEIGHT, as in like=3") from None
    return pairs


def _read_input(args: Namespace) -> tuple[ingest.Log, ConfigSource]:
    """Return the log and the configuration to fit, from the input files or from Redis."""
    if not args.from_redis:
        return engine_setup.read_files(args, args.config), args.config
    if options.get_file_paths(args):
        raise InputError("give either --from-redis or files")
    with engine_setup.open_engine(args, options.get_redis_url(args)) as engine:
        config = args.config or engine.get_deployed_config()
        log = read_log(engine, args.surface)
    for note in log.notes:
        terminal.print_note(note)
    return log, config


def run_command(args: Namespace) -> None:
    with terminal.show_loading_status():
        from feedloom.replay import fit, fit_result, tables

    fit_result.check_output_directory(args.out)
    shared_options = replay.get_shared_options(args)
    if args.from_redis:
        shared_options["redis"] = None  # a copy of the data could exhaust the memory of the Redis that serves
        shared_options["until"] = shared_options["until"] or time.time()
    shared_options["redis"] = args.simulation_redis or shared_options["redis"]
    fit_options = shared_options | get_training_options(args)
    with replay.interrupt_on_sigterm():
        log, config = _read_input(args)
        with log, terminal.show_progress() as progress:
            result = fit(log, config, as_variant=args.as_variant, progress=progress, **fit_options)
    path = result.save(args.out)
    report = result.report
    if args.json:
        summary = {name: getattr(result, name) for name in ("choice", "until", "variant", "is_improvement")}
        print(json.dumps({"config": str(path)} | summary | report.as_dict()))
    else:
        terminal.print_result(f"Validated on {tables.format_heading(report)}")
        replay.print_table(tables.build_accuracy_table(report))
        ndcg = {variant.name: variant.ndcg for variant in report.results}
        terminal.print_result(
            f"\n{_CHOICE_MESSAGES[result.choice]} NDCG before {ndcg['given']:.4f}, after {ndcg[result.choice]:.4f}."
        )
        terminal.print_result(f"Wrote {path}, which has seen the log before {result.format_cutoff()}.")
        if result.variant:
            finding = "significantly" if result.is_improvement else "not significantly"
            terminal.print_result(f"It is the variant {result.variant!r}, and was {finding} better offline.")
        if args.from_redis or result.variant:
            arguments = [str(path), "--namespace", args.namespace]
            terminal.print_result(f"Deploy it: feedloom deploy {shlex.join(arguments)}")
        else:
            arguments = options.format_file_options(args)
            arguments += ["--surface", args.surface, "--config", args.config or "built-in", "--config", str(path)]
            terminal.print_result(f"Test it on what came later: feedloom replay {shlex.join(arguments)}")
    for note in report.notes:
        terminal.print_note(note)
