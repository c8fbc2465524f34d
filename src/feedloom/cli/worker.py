"""Run scheduled builds and refits, and consume events from Kafka.

Any number of workers may run: they share the topic's partitions, and one of them builds at a time. Without --kafka,
it consumes nothing.
"""

import logging
import shlex
from argparse import ArgumentParser, Namespace
from importlib import import_module

from feedloom.cli import options, refit
from feedloom.errors import InputError
lazy from feedloom.cli import terminal
lazy from feedloom.streaming import settings


def add_arguments(parser: ArgumentParser) -> None:
    options.add_redis_option(parser)
    add_option = parser.add_argument
    add_option("--build-every", default="10m", metavar="TIME", help="such as 90s or 6h, or never (default: 10m)")
    add_option("--refit-every", default="never", metavar="TIME", help="run `feedloom refit` this often, such as 7d")
    add_option("--refit-options", default="", metavar="TEXT", help="its options, as in '--surface home --traffic 5'")
    add_option("--metrics", metavar="[HOST:]PORT", help="serve Prometheus metrics here; HOST defaults to 127.0.0.1")
    add_option = parser.add_argument_group("Kafka").add_argument
    add_option("--kafka", metavar="HOST:PORT", help="a comma-separated list of brokers")
    add_option("--topic", metavar="NAME", help="the topic of JSON events")
    add_option("--group", metavar="NAME", help="the consumer group (default: feedloom-NAMESPACE)")
    add_option("--dead-letters", metavar="NAME", help="the topic for invalid messages (default: TOPIC.dead)")
    add_option(
        "--kafka-config", metavar="FILE", help="librdkafka properties, as for TLS and SASL: a NAME=VALUE on each line"
    )


def run_command(args: Namespace) -> None:
    url = options.get_redis_url(args)
    if bool(args.kafka) != bool(args.topic):
        raise InputError("--kafka and --topic go together")
    if not args.kafka and (args.group or args.dead_letters or args.kafka_config):
        raise InputError("--group, --dead-letters and --kafka-config need --kafka")

    stream_settings = None
    if args.kafka:
        stream_settings = settings.StreamSettings(
            brokers=args.kafka,
            topic=args.topic,
            group=args.group or f"feedloom-{args.namespace}",
            dead_letter_topic=args.dead_letters or f"{args.topic}.dead",
            properties=settings.read_properties(args.kafka_config) if args.kafka_config else {},
        )
    worker_settings = settings.WorkerSettings(
        redis_url=url,
        config_path=args.config,
        namespace=args.namespace,
        build_interval_seconds=settings.parse_build_interval(args.build_every),
        refit_interval_seconds=settings.parse_interval(args.refit_every, "--refit-every"),
        refit_arguments=_parse_refit_options(args.refit_options),
        metrics_address=None if args.metrics is None else settings.parse_metrics_address(args.metrics),
        stream=stream_settings,
    )
    if worker_settings.refit_interval_seconds is not None:
        import_module("lightgbm")  # report a missing extra now, not at the first refit
    with terminal.show_loading_status():
        from feedloom.streaming.worker import run_worker

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.INFO)
    run_worker(worker_settings)


def _parse_refit_options(text: str) -> list[str]:
    """Split `text` as a shell does. Exit with a usage error unless it holds options of `refit`."""
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--refit-options: {error}") from None
    parser = ArgumentParser(prog="feedloom worker --refit-options", allow_abbrev=False)
    refit.add_arguments(parser)
    if parser.parse_args(arguments).redis:
        raise InputError("--refit-options takes no --redis, because a refit uses the worker's")
    return arguments
