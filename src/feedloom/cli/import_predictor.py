"""Copy a recommender from a database of the Ruby gem `predictor`.

The gem's keys are only read. They hold no weights or measures, so those come from the table [predictors.NAME] of the
configuration, and similarities are recomputed. Running it again adds new data and removes nothing.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import closing

from feedloom.cli import options
from feedloom.errors import ConfigError, InputError, suggest_name
lazy from feedloom import config
lazy from feedloom.cli import engine_setup, terminal
lazy from feedloom.predictor.gem_reader import GemReader
lazy from feedloom.records import parse_id, parse_ids
lazy from feedloom.storage.executor import RedisExecutor


def add_arguments(parser: ArgumentParser) -> None:
    add_option = parser.add_argument
    add_option("name", metavar="NAME", help="the table [predictors.NAME] that describes the recommender")
    add_option("--prefix", help="the gem's key prefix, such as predictor:Courses (default: predictor:NAME)")
    add_option("--source", metavar="URL", help="the gem's Redis (default: the same as --redis)")
    add_option("--tenant", help="an additional key prefix, as in Predictor(prefix=...)")
    options.add_redis_option(parser)


def run_command(args: Namespace) -> None:
    url = options.get_redis_url(args)
    predictors = config.load(engine_setup.resolve_config(args, url)).predictors
    if args.name not in predictors:
        raise ConfigError(f"the configuration has no [predictors.{args.name}]; {suggest_name(args.name, predictors)}")
    settings = predictors[args.name]
    prefix = args.prefix or f"predictor:{args.name}"

    with (
        closing(RedisExecutor(args.source or url, allow_eviction=True)) as source,
        terminal.show_progress() as report_progress,
    ):
        report_progress(f"Reading {prefix}", 0, 0)
        gem_reader = GemReader(source, prefix)
        items = parse_ids(gem_reader.read_item_ids(), f"{prefix}:all_items")
        matrices = {
            matrix: {
                parse_id(name, f"the set at {prefix}:{matrix}:items:{name}"): parse_ids(
                    item_ids, f"{matrix}:items:{name}"
                )
                for name, item_ids in gem_reader.read_sets(matrix)
            }
            for matrix in settings.matrices
        }
        if not items and not any(matrices.values()):
            existing_prefixes = gem_reader.list_prefixes()
            hint = (
                suggest_name(prefix, existing_prefixes)
                if existing_prefixes
                else "this database holds no key that ends in :all_items"
            )
            raise InputError(f"there is no recommender at --prefix {prefix}; {hint}")

        from feedloom.predictor import Predictor

        with Predictor.from_settings(url, args.name, settings, tenant=args.tenant) as predictor:
            predictor.add_item(items)
            for matrix, sets in matrices.items():
                report_progress(f"Writing {matrix}", 0, 0)
                predictor.add_pairs(matrix, ((name, item) for name, item_ids in sets.items() for item in item_ids))
            report_progress("Computing similarities", 0, 0)
            predictor.process()

    _print_summary(args.name, prefix, items, matrices)


def _print_summary(
    name: str, prefix: str, items: Sequence[str], matrices: Mapping[str, Mapping[str, Sequence[str]]]
) -> None:
    """Print the imported counts, and a note for each configured matrix that has no sets."""
    for matrix, sets in matrices.items():
        if not sets:
            terminal.print_note(
                f"There are no keys {prefix}:{matrix}:items:*; is that the matrix's name in the Ruby class?"
            )
    all_sets = [item_ids for sets in matrices.values() for item_ids in sets.values()]
    counts = {"items": len(set(items).union(*all_sets)), "sets": len(all_sets), "pairs": sum(map(len, all_sets))}
    terminal.print_result(f"Imported {terminal.format_counts(counts)} into the predictor {name!r}.")
