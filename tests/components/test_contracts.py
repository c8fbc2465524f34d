"""Built-in components pass the contract suites, and each contract test detects its defect."""

from itertools import count
from typing import ClassVar

import numpy as np
import pytest

from feedloom.components.registry import find_component
from feedloom.plugins import Filter, Nominator, Ranker, Rule
from feedloom.testing import FilterContract, NominatorContract, RankerContract, RuleContract

NOMINATORS = [
    "best_sellers",
    "bought_together",
    "cart",
    "fresh",
    "geohash",
    "interacted_author",
    "interests",
    "item_similarity",
    "learned_interests",
    "similar_author",
    "subscribed_author",
    "trending",
]


def make_suite(contract, component):
    return type(f"Test{component.__name__}", (contract,), {"component": component})


for _contract, _role, _kinds in [
    (NominatorContract, "nominator", NOMINATORS),
    (RankerContract, "ranker", ["blend", "merged", "newest"]),
]:
    for _kind in _kinds:
        globals()[f"Test_{_kind}"] = make_suite(_contract, find_component(_role, _kind))


class TestInfrequentAuthor(NominatorContract):
    component = find_component("nominator", "infrequent_author")
    options: ClassVar = {"max_age": "1d"}  # each author has four items a day


class Picks(Nominator):
    key: str

    def nominate(self, context):
        (ids,) = yield [("LRANGE", self.key, 0, -1)]
        return {name.decode(): -n for n, name in enumerate(ids)}


class TestNominatorThatReadsRedis(NominatorContract):
    component = Picks
    options: ClassVar = {"key": "picks"}

    def prepare(self, engine, redis):
        redis.rpush("picks", "item-3", "item-5", "unknown")


class Titled(Filter):
    def keep(self, context, candidates):
        return [item.title is not None for item in map(context.catalogue.item, candidates.rows)]


class TestFilter(FilterContract):
    component = Titled


class Flatten(Rule):
    def adjust(self, context, candidates, scores):
        return np.sqrt(scores, out=scores)


class TestRule(RuleContract):
    component = Flatten


class RequiresUser(Nominator):
    def nominate(self, context):
        return {"item-1": len(context.user)}


class ReturnsNothing(Nominator):
    def nominate(self, context):
        return {}


class WritesToRedis(Nominator):
    def nominate(self, context):
        yield [("INCR", "calls")]
        return {"item-1": 1}


class Nondeterministic(Nominator):
    def nominate(self, context, calls=count()):  # noqa: B008
        return {"item-1": next(calls)}


class RanksByRow(Ranker):
    def score(self, context, candidates):
        return candidates.rows


class MutatesCandidates(Ranker):
    def score(self, context, candidates):
        return np.negative(candidates.merged, out=candidates.merged)


@pytest.mark.parametrize(
    ("contract", "component", "test", "message"),
    [
        (NominatorContract, RequiresUser, "test_it_answers_on_an_empty_site", "failed on a request by None"),
        (
            NominatorContract,
            ReturnsNothing,
            "test_it_answers_every_kind_of_request_page_after_page",
            "no request returned",
        ),
        (NominatorContract, WritesToRedis, "test_a_peek_changes_nothing", "wrote to Redis"),
        (NominatorContract, Nondeterministic, "test_threads_and_asyncio_get_the_same_pages", "different pages"),
        (RankerContract, RanksByRow, "test_the_order_in_which_items_arrived_does_not_matter", "row numbers"),
        (RankerContract, MutatesCandidates, "test_it_leaves_the_candidates_as_they_were", "candidates' merged"),
    ],
)
def test_defective_plugin_fails_its_contract(contract, component, test, message):
    with pytest.raises(AssertionError, match=message):
        getattr(make_suite(contract, component)(), test)()
