"""Adding and removing follows and blocks."""

from collections.abc import Callable, Iterable
from itertools import batched

from feedloom.engine.runtime import Runtime
from feedloom.engine.spool import is_large
from feedloom.errors import InputError, format_value
from feedloom.records import Id, parse_id, parse_ids, parse_iterable
from feedloom.storage.keys import Keyspace
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps
from feedloom.storage.users import update_follows

_BATCH_SIZE = 200_000  # pairs
RelationshipWriter = Callable[[Keyspace, list[tuple[str, str]], bool], Steps[None]]


def set_relationships(
    runtime: Runtime, write_pairs: RelationshipWriter, user: Id, authors: Iterable[Id], is_present: bool
) -> Steps[None]:
    """Add or remove the user's relationship to each author. `write_pairs` is `update_follows` or `update_blocks`."""
    user_id = parse_id(user, "user")
    pairs = [(user_id, author) for author in parse_ids(authors, "authors")]
    if is_large(pairs):
        yield OFFLOAD_TO_THREAD
    yield from prepare_write(runtime.keys)
    yield from write_pairs(runtime.keys, pairs, is_present)


def follow_many(runtime: Runtime, pairs: Iterable[tuple[Id, Id]]) -> Steps[None]:
    """Validate all (user, author) `pairs`, then store them as follows."""
    if is_large(parse_iterable(pairs, "pairs")):
        yield OFFLOAD_TO_THREAD
    parsed_pairs = [_parse_pair(pair, i) for i, pair in enumerate(pairs)]
    yield from prepare_write(runtime.keys)
    for batch in batched(parsed_pairs, _BATCH_SIZE):
        yield from update_follows(runtime.keys, batch, True)


def _parse_pair(pair: object, index: int) -> tuple[str, str]:
    location = f"pairs[{index}]"
    ids = list(parse_iterable(pair, location))
    if len(ids) != 2:
        raise InputError(f"{location} must be (user, author), not {format_value(pair)}")
    try:
        return parse_id(ids[0], "user"), parse_id(ids[1], "author")
    except InputError as error:
        raise error.with_location(location, index) from None
