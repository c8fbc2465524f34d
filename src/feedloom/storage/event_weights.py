"""The weight that each event type had in the configuration of the application that last recorded it."""

import json
from collections.abc import Mapping
from itertools import chain

from pydantic_core import to_json

from feedloom.config.events import EventWeight, parse_event_weight
from feedloom.storage.keys import Keyspace
from feedloom.storage.steps import Steps, parse_map_reply


def save_type_weights(keys: Keyspace, names: set[str], weights: Mapping[str, EventWeight]) -> Steps[None]:
    """Store the `weights` of `names`. It skips `keys.saved_types`, so run it together with `save_type_names`."""
    if pairs := [(name, to_json(weights[name])) for name in names - keys.saved_types if name in weights]:
        yield [("HSET", keys.shared_prefix + "type-weights", *chain.from_iterable(pairs))]


def read_type_weights(keys: Keyspace) -> Steps[dict[str, EventWeight]]:
    """Return the stored weight of each event type, sorted by name."""
    (reply,) = yield [("HGETALL", keys.shared_prefix + "type-weights")]
    return {
        name.decode(): parse_event_weight(json.loads(weight)) for name, weight in sorted(parse_map_reply(reply).items())
    }
