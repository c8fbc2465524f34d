"""The `text_similarity` nominator, and the index behind it."""

import math
import random
from collections import Counter

import pytest

from feedloom import ConfigError, Event, Item
from feedloom.index import text_index
from feedloom.index.text_terms import tokenize_records
from feedloom.storage.item_records import ItemRecord
from tests.helpers import DAY, NOW, get_source_scores, make_ids, make_items, make_like_events

SOURCE = "text_similarity"


@pytest.fixture
def make_text_engine(make_engine):
    def make_text_engine(**options):
        return make_engine(nominators={SOURCE: options}, fallback=[], exposure="off")

    return make_text_engine


def get_scores(engine, *seeds, user=None, **options):
    return get_source_scores(engine.feed(user, items=seeds, limit=100, **options), SOURCE)


def generate_title(generator):
    return " ".join(f"w{int(generator.paretovariate(0.4))}" for _ in range(generator.randint(1, 9)))


def compute_expected_scores(titles, seed):
    """Score every item against `seed` by brute force."""
    weights = {}
    for item_id, title in titles.items():
        tokenized = tokenize_records([ItemRecord(item_id, title=title).pack()])
        weights[item_id] = dict(zip(tokenized.terms.tolist(), tokenized.weights.tolist(), strict=True))
    frequencies = Counter(term for terms in weights.values() for term in terms)
    query = {
        term: weight * math.log((len(titles) + 1) / (frequencies[term] + 0.5)) ** 1.5
        for term, weight in weights[seed].items()
    }
    sums = {item_id: sum(query.get(term, 0) * w for term, w in terms.items()) for item_id, terms in weights.items()}
    return {item_id: value / sums[seed] for item_id, value in sums.items() if value and item_id != seed}


@pytest.mark.parametrize("built_count", [0, 40, 80])
def test_scores_equal_brute_force(make_text_engine, built_count):
    generator = random.Random(1)
    titles = {item_id: generate_title(generator) for item_id in make_ids(range(80))}
    items = [Item(item_id, title=title, created=NOW - generator.random() * DAY) for item_id, title in titles.items()]
    engine = make_text_engine()
    engine.add_items(items[:built_count])
    engine.build()
    engine.warm()
    engine.add_items(items[built_count:])
    for seed in ("p0", "p33", "p79"):
        assert get_scores(engine, seed) == pytest.approx(compute_expected_scores(titles, seed))


@pytest.mark.parametrize("is_built", [False, True])
def test_new_and_edited_items_need_no_build(make_engine, is_built):
    engine = make_engine()

    def find_related(item_id):
        return set(get_source_scores(engine.feed(None, "related", items=[item_id]), SOURCE))

    engine.add_items([Item("bread", title="Rye sourdough"), Item("bike", text="Gravel rides"), Item("bare")])
    if is_built:
        engine.build()
    assert find_related("bread") == find_related("bare") == find_related("unknown") == set()
    engine.add_items([Item("new", title="SOURDOUGH starter"), Item("repost", original="new")])
    assert (find_related("new"), find_related("bread"), find_related("repost")) == ({"bread"}, {"new"}, {"bread"})
    engine.update_item("bread", title="Gravel tyres")
    assert (find_related("new"), find_related("bike")) == (set(), {"bread"})
    engine.update_item("bread", title="Rye sourdough")
    assert (find_related("new"), find_related("bike")) == ({"bread"}, set())
    engine.remove_items(["bread"])
    assert find_related("new") == set()


def test_related_ranks_by_similarity_alone_until_other_sources_have_candidates(make_engine):
    engine = make_engine()
    engine.add_items(
        [
            Item("seed", title="rye bread recipe"),
            Item("old", title="rye bread recipe", created=NOW - 3000 * DAY),
            Item("recent", title="rye bread recipe book"),
            Item("bought"),
        ]
    )
    assert engine.feed(None, "related", items=["seed"]).ids[:2] == ["old", "recent"]
    engine.add_baskets({"order": ["seed", "bought"]})
    assert engine.feed(None, "related", items=["seed"]).ids == ["bought", "recent", "old"]


def test_home_uses_the_text_of_the_history(make_engine):
    engine = make_engine()
    engine.add_items([Item("liked", title="rye bread"), Item("new", text="Bread"), Item("other", title="golf")])
    engine.record(make_like_events("bob", "liked"))
    assert engine.feed("bob").ids == ["new", "other"]


def test_processes_agree_after_any_sequence_of_changes(make_text_engine):
    generator = random.Random(2)
    follower = make_text_engine(max_postings=100, limit=10)
    titles = [generate_title(generator) for _ in range(300)]
    follower.add_items(make_items(300, title=titles.__getitem__))
    for step in range(6):
        if step == 2:
            follower.build()
        for n in generator.sample(range(300), 20):
            long_text = " ".join(f"t{generator.randrange(50_000)}" for _ in range(900))  # overflows the overlay
            changes = [
                {"title": generator.choice([generate_title(generator), titles[n], None])},
                {"created": NOW - generator.random() * DAY},
                {"text": generator.choice([long_text, long_text, None])},
                {"quality": generator.random()},
            ]
            follower.update_item(f"p{n}", **generator.choice(changes))
            follower.warm()
        restarted = make_text_engine(max_postings=100, limit=10)
        results = [[get_scores(engine, f"p{n}") for n in range(0, 300, 30)] for engine in (follower, restarted)]
        assert results[0] == results[1]
        assert any(results[0])


def test_a_new_process_tokenizes_only_the_changes_since_the_build(make_text_engine, monkeypatch):
    writer = make_text_engine()
    writer.add_items(make_items(50, title=lambda n: f"topic{n % 25}"))
    writer.build()
    writer.update_item("p1", title="topic0")
    tokenized_records = []

    def record_call(records):
        tokenized_records.extend(records)
        return tokenize_records(records)

    monkeypatch.setattr(text_index, "tokenize_records", record_call)
    assert set(get_scores(make_text_engine(), "p0")) == {"p1", "p25"}
    assert [ItemRecord.unpack(record).id for record in tokenized_records] == ["p1"]


def test_a_lost_segment_is_replaced_by_tokenizing(make_text_engine, client, caplog):
    writer = make_text_engine()
    writer.add_items(make_items(2, title="rye"))
    writer.build()
    assert sum(client.hdel(key, "artifact:text:0") for key in client.scan_iter("*build:*", _type="hash")) == 1
    assert set(get_scores(make_text_engine(), "p0")) == {"p1"}
    assert "text index failed to load" in caplog.text


def test_common_terms_are_truncated_to_the_newest_items(make_text_engine):
    engine = make_text_engine(max_postings=100, limit=5)
    engine.add_items(make_items(1000, title=lambda n: "common rare" if n in (0, 999) else "common other"))
    scores = get_scores(engine, "p0")
    assert max(scores, key=scores.get) == "p999"
    assert len(scores) == 5
    assert set(scores) <= set(make_ids([*range(100), 999]))


@pytest.mark.parametrize("first_eligible", [300, 3990])
def test_a_rare_filter_still_fills_the_limit(make_text_engine, first_eligible):
    engine = make_text_engine(max_postings=100, limit=10)
    eligible = range(first_eligible, first_eligible + 10)
    engine.add_items(make_items(4000, title="common", attributes=lambda n: {"in_stock": n in eligible}))
    engine.add_items([Item("unrelated", title="other", attributes={"in_stock": True})])
    assert set(get_scores(engine, "p0", where={"in_stock": True})) == set(make_ids(eligible))


@pytest.mark.parametrize("removed_count", [300, 3990])
def test_removed_items_do_not_count_toward_the_limit(make_text_engine, removed_count):
    engine = make_text_engine(max_postings=100, limit=10)
    engine.add_items(make_items(4000, title="common"))
    engine.remove_items(make_ids(range(removed_count)))
    assert len(get_scores(engine, "p0")) == 10


def test_each_interest_in_the_history_gets_candidates(make_text_engine):
    engine = make_text_engine(limit=10)
    for topic in ("bread", "chess", "golf"):
        engine.add_items(make_items(40, topic, title=lambda n, topic=topic: f"{topic} {topic}{n}"))
    engine.record(make_like_events("bob", *make_ids(range(8), "bread")))
    engine.record([Event("bob", "chess0", "view", NOW - DAY), Event("bob", "golf0", "dislike", NOW)])
    topics = Counter(item_id.rstrip("0123456789") for item_id in get_scores(engine, user="bob"))
    assert topics == {"bread": 9, "chess": 1}


def test_popularity_multiplies_the_similarity(make_text_engine):
    engine = make_text_engine(popularity=0.5)
    engine.add_items(make_items(3, title="rye"))
    engine.record(Event(user, "p2", "like", NOW) for user in ("ann", "bob", "cy"))
    assert get_scores(engine, "p0") == pytest.approx({"p1": 1, "p2": 2}, rel=0.001)
    assert engine.why(None, "p2", items=["p0"]).sources == pytest.approx({SOURCE: 2}, rel=0.001)


def test_a_site_without_text_stores_and_indexes_nothing(make_text_engine):
    engine = make_text_engine()
    engine.add_items(make_items(3, tags=["rye"]))
    engine.build()
    assert get_scores(engine, "p0") == {}
    view = engine.service.runtime.replica.view
    assert view.artifacts["text"].arrays is None
    assert "text" not in view.manifest.array_chunks
    engine.add_items(make_items(2, title="bread"))
    assert set(get_scores(engine, "p0")) == {"p1"}


@pytest.mark.parametrize("is_built", [False, True])
def test_items_with_tags_alone_match_once_any_item_has_text(make_text_engine, is_built):
    engine = make_text_engine()
    engine.add_items([Item("photo", tags=["rye"]), Item("video", tags=["rye"]), Item("other", tags=["golf"])])
    assert get_scores(engine, "photo") == {}
    engine.add_items([Item("article", title="Rye bread")])
    if is_built:
        engine.build()
    for reader in (engine, make_text_engine()):
        assert set(get_scores(reader, "photo")) == {"video", "article"}
        assert set(get_scores(reader, "article")) == {"photo", "video"}


def test_erasure_leaves_neither_text_nor_terms(make_text_engine, client):
    engine = make_text_engine()
    engine.add_items([Item("secret", author="ann", text="zq9xv7 rye"), Item("other", title="rye")])
    (term,) = tokenize_records([ItemRecord("p", text="zq9xv7").pack()]).terms

    def find_traces():
        keys = [key for key in client.scan_iter(_type="hash") if client.ttl(key) < 0]  # a replaced generation expires
        values = [value for key in keys for value in client.hvals(key)]
        return [trace in b"".join(values) for trace in (b"zq9xv7", term.tobytes())]

    engine.build()
    assert (find_traces(), set(get_scores(engine, "other"))) == ([True, True], {"secret"})
    engine.forget_user("ann")
    assert get_scores(engine, "other") == get_scores(engine, "secret") == {}
    engine.build()
    assert find_traces() == [False, False]


@pytest.mark.parametrize("option", [{"seeds": 0}, {"seeds": 51}, {"popularity": -1.0}, {"max_postings": 0}])
def test_invalid_options_are_rejected(make_text_engine, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        make_text_engine(**option)
