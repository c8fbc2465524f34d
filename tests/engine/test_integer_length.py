"""An integer id, tag or attribute has the length limit of its text."""

import pytest

from feedloom import Engine, Event, InputError, Item, Matrix, Predictor
from feedloom.records import MAX_ID_LENGTH

# The last one is over the limit of Python's own integer-to-text conversion.
LONG_INTEGERS = {"1025": 10**MAX_ID_LENGTH, "negative": -(10 ** (MAX_ID_LENGTH - 1)), "5001": 10**5000}
CALLS = {
    "item id": lambda engine, value: engine.add_items([Item(value)]),
    "author": lambda engine, value: engine.add_items([Item("p", value)]),
    "original": lambda engine, value: engine.add_items([Item("p", original=value)]),
    "tag": lambda engine, value: engine.add_items([Item("p", tags=[value])]),
    "attribute name": lambda engine, value: engine.add_items([Item("p", attributes={value: 1})]),
    "attribute value": lambda engine, value: engine.add_items([Item("p", attributes={"size": value})]),
    "attribute list": lambda engine, value: engine.add_items([Item("p", attributes={"size": [1, value]})]),
    "update_item": lambda engine, value: engine.update_item(value, title="new"),
    "remove_items": lambda engine, value: engine.remove_items([value]),
    "event user": lambda engine, value: engine.record([Event(1, 1), Event(value, 1)]),
    "event item": lambda engine, value: engine.record([Event(1, 1), Event(1, value)]),
    "undo": lambda engine, value: engine.undo([Event(1, value)]),
    "basket id": lambda engine, value: engine.add_baskets({value: [1]}),
    "basket item": lambda engine, value: engine.add_baskets({1: [value]}),
    "block": lambda engine, value: engine.block(1, value),
    "follow_many": lambda engine, value: engine.follow_many([(value, 1)]),
    "set_interests": lambda engine, value: engine.set_interests(1, [value]),
    "feed user": lambda engine, value: engine.feed(value),
    "where name": lambda engine, value: engine.feed(1, where={value: 1}),
    "where value": lambda engine, value: engine.feed(1, where={"size": value}),
    "pins": lambda engine, value: engine.feed(1, pins={value: 1}),
    "boosts": lambda engine, value: engine.feed(1, boosts=[{"tag": value, "factor": 2}]),
    "rank": lambda engine, value: engine.rank(1, [value]),
}


@pytest.mark.parametrize("value", LONG_INTEGERS.values(), ids=LONG_INTEGERS)
def test_long_integer_is_refused_before_any_write(client, value):
    engine, predictor = Engine(client), Predictor(client, "courses", matrices={"users": Matrix()})
    for call in CALLS.values():
        with pytest.raises(InputError, match="longer than 1024 characters"):
            call(engine, value)
    with pytest.raises(InputError, match="longer than 1024 characters"):
        predictor.add_pairs("users", [(1, value)])
    assert [key for key in client.scan_iter() if not key.endswith(b":format")] == []


@pytest.mark.parametrize("value", [10**MAX_ID_LENGTH - 1, 1 - 10 ** (MAX_ID_LENGTH - 1)], ids=["positive", "negative"])
def test_longest_integer_can_be_read_and_removed_by_its_text(make_engine, value):
    engine = make_engine()
    engine.add_items([Item(value, tags=[value], attributes={"size": value})])
    assert engine.feed(None, tags=[str(value)], where={"size": str(value)}).ids == [str(value)]
    engine.remove_items([str(value)])
    assert engine.feed(None).ids == []
