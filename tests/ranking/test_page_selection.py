"""The re-ranker against a brute-force reference. Item i has rank i, and source j proposes a drawn set of items."""

from collections import Counter
from typing import ClassVar

from hypothesis import given
from hypothesis import strategies as st

from feedloom import Engine
from feedloom.plugins import Nominator, register
from tests.helpers import NOW, make_ids, make_items

ITEM_COUNT = 14
LIMIT = 8
INDICES = st.integers(0, ITEM_COUNT - 1)
POSITIONS = st.integers(1, LIMIT + 1)
ITEMS = st.lists(
    st.tuples(st.sampled_from(["ann", "bob", "cy", None]), st.sets(st.sampled_from("wxyz"))),
    min_size=ITEM_COUNT,
    max_size=ITEM_COUNT,
)
UNRELATED_ITEMS = [(None, set())] * ITEM_COUNT
SINGLE_SOURCE = [{"indices": list(range(ITEM_COUNT))}]
SOURCE_INDICES = st.lists(INDICES, unique=True)
SHARES = st.sampled_from([0.125, 0.25, 0.5, 1.0, 3.0])
SOURCES = st.lists(
    st.fixed_dictionaries(
        {"indices": SOURCE_INDICES}, optional={"share": SHARES, "slots": st.lists(POSITIONS, max_size=3, unique=True)}
    ),
    min_size=1,
    max_size=3,
)
PINS = st.lists(st.tuples(POSITIONS, INDICES), max_size=3, unique_by=(lambda pin: pin[0], lambda pin: pin[1])).map(dict)


@register("listed_indices")
class ListedIndicesNominator(Nominator):
    inline: ClassVar[bool] = True
    indices: list[int]

    def nominate(self, context):
        return dict.fromkeys(make_ids(self.indices), 1.0)


def create_engine(items, sources, pins, **rerank):
    surface = {
        "nominators": {f"s{index}": {"kind": "listed_indices", **source} for index, source in enumerate(sources)},
        "ranker": {"kind": "newest"},
        "rerank": {"pins": {f"p{index}": position for position, index in pins.items()}, **rerank},
    }
    engine = Engine("memory://", config={"surfaces": {"home": surface}}, clock=lambda: NOW)
    engine.add_items(make_items(len(items), author=lambda i: items[i][0], tags=lambda i: list(items[i][1])))
    return engine


def read_page(items, sources, pins, **rerank):
    with create_engine(items, sources, pins, **rerank) as engine:
        return [int(item_id[1:]) for item_id in engine.feed(None, limit=LIMIT).ids]


def list_shares(sources):
    """Return (share, proposed indices) pairs. Sources with no share divide the rest of the page."""
    shares = [(source["share"], set(source["indices"])) for source in sources if "share" in source]
    remainder = 1 - sum(share for share, _ in shares)
    if 0 < len(shares) < len(sources) and remainder > 0:
        shares.append((remainder, {i for source in sources if "share" not in source for i in source["indices"]}))
    return shares


def select_reference_page(items, sources, pins, diversity=0.0, max_per_author=LIMIT + 3, author_spacing=0):
    pins = {position: index for position, index in pins.items() if position <= LIMIT}
    ranked = sorted({index for source in sources for index in source["indices"]} | set(pins.values()))
    labels = [tags | {author} - {None} for author, tags in items]
    shares = list_shares(sources)
    fill_counts = Counter()
    page = []

    def compute_gain(index):
        similarities = [len(labels[index] & labels[i]) / (len(labels[index] | labels[i]) or 1) for i in page]
        gain = (1 - diversity) * 10 / (10 + ranked.index(index)) - diversity * max(similarities, default=0)
        recent_authors = {items[i][0] for i in page[::-1][:author_spacing]} - {None}
        return gain - 2 * (items[index][0] in recent_authors)

    for position in range(1, LIMIT + 1):
        used = {*page, *pins.values()}
        author_counts = Counter(items[i][0] for i in used if items[i][0])
        allowed = {i for i in ranked if i not in used and author_counts[items[i][0]] < max_per_author}
        reserved = {i for source in sources if position in source.get("slots", ()) for i in source["indices"]}
        open_shares = [j for j, (_, indices) in enumerate(shares) if indices & allowed]
        if position in pins or not allowed:
            if pins:
                page.append(pins.pop(min(pins)))
            continue
        if reserved & allowed:
            allowed &= reserved
        elif open_shares:
            share = min(open_shares, key=lambda j: (fill_counts[j] + 0.5) / shares[j][0])
            fill_counts[share] += 1
            allowed &= shares[share][1]
        page.append(max(sorted(allowed), key=compute_gain))
    return page


@given(ITEMS, st.floats(0, 1))
def test_mmr_matches_brute_force(items, diversity):
    arguments = items, SINGLE_SOURCE, {}
    assert read_page(*arguments, diversity=diversity) == select_reference_page(*arguments, diversity=diversity)


@given(SOURCES, PINS)
def test_shares_slots_and_pins_match_brute_force(sources, pins):
    assert read_page(UNRELATED_ITEMS, sources, pins) == select_reference_page(UNRELATED_ITEMS, sources, pins)


@given(ITEMS, SOURCES, PINS, st.sampled_from([0.0, 0.3]), st.integers(1, 3), st.integers(0, 2))
def test_allocation_constraints_and_strategy_combined_match_brute_force(items, sources, pins, diversity, cap, spacing):
    rerank = {"diversity": diversity, "max_per_author": cap, "author_spacing": spacing}
    assert read_page(items, sources, pins, **rerank) == select_reference_page(items, sources, pins, **rerank)


@given(ITEMS, st.integers(1, 4), st.integers(1, 6), INDICES)
def test_rejection_rule_matches_brute_force(items, max_per_author, max_per_tag, index):
    rerank = {"max_per_author": max_per_author, "max_per_tag": max_per_tag, "author_spacing": 1}
    with create_engine(items, SINGLE_SOURCE, {}, **rerank) as engine:
        page = [int(item_id[1:]) for item_id in engine.feed(None, limit=4).ids]
        rule = engine.why(None, f"p{index}", limit=4).rule
    author, tags = items[index]
    if index in page:
        expected = None
    elif author and sum(items[i][0] == author for i in page) >= max_per_author:
        expected = "max_per_author"
    elif any(sum(tag in items[i][1] for i in page) >= max_per_tag for tag in tags):
        expected = "max_per_tag"
    else:
        expected = "layout" if index < len(page) else "limit"
    assert rule == expected
