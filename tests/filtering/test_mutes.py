"""Muted authors, tags, words and reposts, and the life cycle of mutes and user attributes."""

import pytest

from feedloom import Engine, Event, InputError, Item
from feedloom.operations import export, restore

NO_MUTES = {"authors": [], "tags": [], "words": [], "reposts_by": []}


def get_rules(engine, user, ids):
    return [engine.why(user, item).rule for item in ids]


def test_each_kind_of_mute_is_one_way_and_reversible(make_engine):
    engine = make_engine(extends="home", exposure="off")
    engine.add_items(
        [
            Item("by-ann", "ann"),
            Item("tagged", "cy", tags=["Politics"]),
            Item("worded", "cy", text="A SPOILER!"),
            Item("link", "di", original="https://example.com/"),
            Item("by-di", "di"),
            Item("by-bob", "bob"),
        ]
    )
    engine.follow("bob", "ann", "cy", "di")
    engine.mute("bob", authors=["ann"], tags=["POLITICS"], words=["Spoiler"], reposts_by=["di"])
    muted_ids = ["by-ann", "tagged", "worded", "link"]
    assert engine.feed("bob", pins={"worded": 1}).ids == engine.rank("bob", [*muted_ids, "by-di"]).ids == ["by-di"]
    assert get_rules(engine, "bob", muted_ids) == ["muted_author", "muted_tag", "muted_word", "muted_reposts"]
    assert len(engine.feed("ann").ids) == 5
    engine.unmute("bob", authors=["ann"], tags=["politics"], words=["SPOILER"], reposts_by=["di", "unknown"])
    assert set(engine.feed("bob", "following").ids) == {*muted_ids, "by-di"}
    assert engine.export_user("bob")["mutes"] == NO_MUTES


def test_mutes_hide_reposts_of_muted_items_and_precede_the_limit(make_engine, clock):
    engine = make_engine(nominators={"fresh": {"limit": 2}})
    originals = [Item("p0", "ann"), Item("p1", tags=["x"]), Item("p2", title="spoiler")]
    reposts = [Item(f"r{n}", "cy", original=f"p{n}", tags=["other"], title="look") for n in range(3)]
    engine.add_items([*originals, *reposts, Item("old1", created=clock() - 9), Item("old2", created=clock() - 9)])
    engine.mute("bob", authors=["ann"], tags=["x"], words=["spoiler"])
    assert get_rules(engine, "bob", ["r0", "r1", "r2"]) == ["muted_author", "muted_tag", "muted_word"]
    assert set(engine.feed("bob").ids) == {"old1", "old2"}


@pytest.mark.parametrize(
    ("word", "matching", "other"),
    [
        (
            "cat",
            ["Cat", "my cat's toy", "#CAT", "猫cat猫", "c\u00adat", "\uff23\uff21\uff34"],
            ["cats", "concat", "c at"],
        ),
        ("straße", ["STRASSE"], ["strasser"]),
        ("café", ["CAFE\u0301"], ["cafe", "cafés"]),
        ("game of thrones", ["a game of game of\nThrones."], ["game of", "thrones of game", "game of the thrones"]),
        ("東京", ["明日は東京都へ"], ["京東", "東の京"]),
        ("猫", ["黑猫警长"], ["狗"]),
        ("แมว", ["ฉันรักแมวมาก"], ["แมลง"]),
        ("스포일러", ["스포일러가 있다"], ["스포츠"]),
        ("कम", ["बहुत कम है"], ["कमी", "कमल"]),
        ("c++", ["I like C++."], ["plan c"]),
        ("🕷", ["eek🕷\ufe0f"], ["eek"]),
    ],
)
def test_muted_words_match_whole_words_in_any_case_and_script(clock, word, matching, other):
    engine = Engine("memory://", clock=clock)
    engine.add_items(Item(f"title:{text}", title=text) for text in matching + other)
    engine.add_items(Item(f"text:{text}", title="a\0b", text=text, attributes={"n": 1}) for text in matching + other)
    engine.mute("bob", words=["unrelated", word])
    assert set(engine.feed("bob").ids) == {f"{field}:{text}" for field in ("title", "text") for text in other}


def test_muted_words_follow_edits_and_catalogue_growth(server, clock):
    writer, reader = (Engine(server.client, clock=clock) for _ in range(2))
    writer.add_items([Item("split", title="big", text="news"), Item("edited", title="calm")])
    writer.mute("bob", words=["big news"])
    for n in range(12):
        writer.update_item("edited", text="filler " * 200 + ("Big news" if n % 2 else "small news"))
        assert set(reader.feed("bob", peek=True).ids) == ({"split"} if n % 2 else {"split", "edited"})
    writer.add_items(Item(f"p{n}", title="big news") for n in range(3000))
    assert reader.feed("bob").ids == ["split"]


def test_invalid_mute_changes_nothing(make_engine):
    engine = make_engine()
    engine.mute("bob", words=[f"w{n}" for n in range(1000)])
    for options, message in [
        ({"words": "spoiler"}, "words must be a list"),
        ({"words": ["ok", " ... "]}, r"words\[1\] has no letter"),
        ({"words": ["x" * 101]}, "longer than 100 characters"),
        ({"words": ["one more"]}, "would have 1,001 mutes"),
        ({"tags": [None]}, r"tags\[0\] must be a string"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.mute("bob", authors=["ann"], **options)
    assert engine.export_user("bob")["mutes"]["authors"] == []


def test_mutes_and_attributes_are_exported_restored_and_erased(server, clock, tmp_path):
    config = {"retention": {"events": "1d"}}
    engine, restored = (Engine(server.client, config=config, namespace=name, clock=clock) for name in "ab")
    mutes = {"authors": ["secret-a"], "tags": ["Secret-T"], "words": ["secret w"], "reposts_by": ["secret-r"]}
    attributes = {"city": "secret-c", "height": 1.8}
    engine.add_items([Item("hidden", title="secret w"), Item("shown")])
    engine.record([Event("bob", "shown", time=clock() - 10**6)])
    engine.mute("bob", **mutes)
    engine.set_user_attributes("bob", attributes)
    engine.build()  # retention deletes only the event
    export(engine, tmp_path / "export")
    restore(restored, tmp_path / "export")
    assert restored.feed("bob").ids == ["shown"]
    for instance in (engine, restored):
        data = instance.export_user("bob")
        assert (data["mutes"], data["attributes"]) == (mutes, attributes)
    clock.now += 1
    for instance in (engine, restored):
        instance.forget_user("bob")
    restore(restored, tmp_path / "export")
    assert restored.export_user("bob")["mutes"] == NO_MUTES
    stored = [value for key in server.client.scan_iter("*:u:*") for value in server.client.hvals(key)]
    assert stored
    assert b"secret" not in b"".join(stored).lower()
