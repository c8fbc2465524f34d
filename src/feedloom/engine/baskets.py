"""Adding, replacing and deleting baskets."""

import marshal
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, islice
from typing import Any

from feedloom.engine.items import register_item_ids
from feedloom.engine.runtime import Runtime
from feedloom.engine.spool import LARGE_INPUT_SIZE, open_spool
from feedloom.errors import InputError, format_value
from feedloom.records import MAX_ID_LENGTH, Id, parse_id, parse_iterable
from feedloom.storage.baskets import pack_basket
from feedloom.storage.keys import hash_item_id
from feedloom.storage.migration import prepare_write
from feedloom.storage.steps import OFFLOAD_TO_THREAD, Steps

Baskets = Mapping[Any, Iterable[Id]] | Iterable[tuple[Id, Iterable[Id]]]
MAX_BASKET = 10_000  # items
_BATCH_SIZE = 4096


def add_baskets(runtime: Runtime, baskets: Baskets) -> Steps[None]:
    """Validate all `baskets`, then store them."""
    if not isinstance(baskets, (dict, list, tuple)) or len(baskets) >= LARGE_INPUT_SIZE // 8:
        yield OFFLOAD_TO_THREAD
    now = runtime.now()
    item_keys: dict[str, int] = {}
    with open_spool() as spool:
        for batch in batched(_pack_baskets(baskets, item_keys), _BATCH_SIZE):
            spool.append(marshal.dumps(dict(batch)))
        yield from prepare_write(runtime.keys)
        # Register ids first, so that no stored basket references an unknown item key.
        yield from register_item_ids(runtime.items, list(item_keys), list(item_keys.values()), [now] * len(item_keys))
        for chunk in spool.read_chunks():
            yield from runtime.baskets.write_records(marshal.loads(chunk))


def _pack_baskets(baskets: Baskets, item_keys: dict[str, int]) -> Iterator[tuple[bytes, bytes]]:
    """Validate each basket and yield its id and packed record. Adds each item's id and key to `item_keys`."""
    pairs = baskets.items() if isinstance(baskets, Mapping) else parse_iterable(baskets, "baskets")
    for basket_index, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise InputError(
                f"baskets must map each basket's id to its items, but entry {basket_index} is {format_value(pair)}"
            )
        try:
            basket_id = parse_id(pair[0], "its id").encode()
            member_keys = set()
            for item_index, item in enumerate(islice(parse_iterable(pair[1], "items"), MAX_BASKET + 1)):
                key = item_keys.get(item) if type(item) is str else None
                if key is None:
                    item_id = parse_id(item, f"items[{item_index}]")
                    key = item_keys[item_id] = hash_item_id(item_id)
                if item_index == MAX_BASKET:
                    raise InputError(f"it has more than {MAX_BASKET:,} items, the limit")
                member_keys.add(key)
        except InputError as error:
            field = format_value(pair[0], MAX_ID_LENGTH) if type(pair[0]) is int else str(pair[0])
            raise InputError(f"baskets[{format_value(pair[0])}]: {error}", field) from None
        yield basket_id, pack_basket(basket_id, member_keys)
