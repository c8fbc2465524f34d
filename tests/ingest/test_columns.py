import pytest

from feedloom import Event, InputError, Item
from feedloom.ingest import Basket, Follow, Reading, read


def test_column_aliases_are_recognised(write_file):
    with read(
        items=write_file("Longitude,movieId,Genres,Latitude,Name,expires_at,repost_of\n2,m,a|b,1,Up,9,k\n"),
        follows=write_file("followee_id,follower_id,created_at\nann,bob,3\n"),
        baskets=write_file("SKU,Order ID,order date\nx,o1,4\n"),
    ) as log:
        assert list(log.items()) == [Item("m", lat=1, lon=2, tags=["a", "b"], title="Up", expires=9, original="k")]
        assert list(log.follows()) == [Follow("bob", "ann", 3)]
        assert list(log.baskets()) == [Basket("o1", ["x"], 4)]


def test_the_event_type_defaults_to_view_and_unused_columns_are_noted(write_file):
    path = write_file("event_id,userId,movieId,price,timestamp\n1,u,m,4.5,9\n")
    with read(events=path) as log:
        assert list(log.events()) == [Event("u", "m", "view", 9)]
        assert log.notes == [f"Columns of {path} left unused: event_id, price."]


def test_options_map_columns_and_event_types(write_file):
    reading = Reading(
        columns={"user": "who", "events.item": "user", "time": ""}, event_types={"Fav": "save", "ping": ""}
    )
    path = write_file("who,user,type,time\na,x,fav,?\nb,y,ping,?\nc,z,clap,?\nd,z,impression,?\n")
    with read(events=path, reading=reading, config={"events": {"clap": 2}}) as log:
        actual = [(event.user, event.item, event.type) for event in log.events()]
        assert actual == [("a", "x", "save"), ("c", "z", "clap"), ("d", "z", "impression")]
        assert "Events of the types that were mapped to nothing, left out: 1." in log.notes


def test_named_columns_become_attributes(write_file):
    path = write_file("item,Colour,size,junk\na,red,S/M,1\nb,,L,2\n")
    with read(items=path, reading=Reading(attributes=["colour", "size"], tag_separator="/")) as log:
        assert [item.attributes for item in log.items()] == [{"colour": "red", "size": ["S", "M"]}, {"size": "L"}]


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("who,item", {}, "no user column among 'who', 'item'; .* --column events.user=NAME"),
        ("user,product_id,sku", {}, "'product_id' and 'sku' could each be the item column"),
        ("user,item,when", {"columns": {"events.time": "wen"}}, "has no column 'wen'; did you mean 'when'"),
        ("user,item,time", {"columns": {"time": "at"}}, "no input that takes the field time has a column 'at'"),
        ("user,item", {"columns": {"usr": "a"}}, "unknown field 'usr'; did you mean 'user'"),
        ("user,item", {"event_types": {"fav": "lik"}}, "unknown type 'lik'; did you mean 'like'"),
        ("user,item", {"timezone": "Europe/Pariss"}, "did you mean 'Europe/Paris'"),
        ("user,item", {"time_format": "%Q"}, "the time format '%Q' is invalid"),
        ("user,item", {"encoding": "klingon"}, "unknown encoding 'klingon'"),
    ],
)
def test_an_invalid_header_or_option_raises_an_error_with_advice(write_file, header, options, message):
    with pytest.raises(InputError, match=message):
        read(events=write_file(header), reading=Reading(**options))
