"""Derives `golden_cases.json` from the rules in `docs/predictor.md` by brute force, without running a Predictor.

Run `python -m tests.predictor.golden_cases` to rewrite the file.
"""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from tests.similarity import brute_force

CASES_PATH = Path(__file__).with_suffix(".json")
SETS = {
    "users": {
        "u1": ["oak", "elm", "fir"],
        "u2": ["oak", "elm", "10", "9"],
        "u3": ["fir", "yew", "épicéa"],
        "u4": ["oak", "yew", "Ash"],
        "u5": ["elm", "fir"],
    },
    "tags": {"conifer": ["fir", "yew", "épicéa"], "broadleaf": ["oak", "elm", "Ash"], "u1": ["oak", "9"]},
}
CHANGES = [
    {"op": "add_and_process", "matrix": "users", "set": "u5", "items": ["yew", "box"]},
    {"op": "delete_pair", "matrix": "users", "set": "u1", "item": "elm"},
    {"op": "delete_from_matrix", "matrix": "tags", "item": "fir"},
    {"op": "delete_item", "item": "9"},
    {"op": "add", "matrix": "tags", "set": "conifer", "items": ["10"]},
    {"op": "process_items", "items": ["10"]},
]
QUERIES = [
    *({"query": "similarities", "item": item} for item in ("oak", "fir", "10", "9", "unknown")),
    {"query": "similarities", "item": "oak", "offset": 1, "limit": 2, "exclude": ["elm"]},
    {"query": "predictions", "matrix": "users", "set": "u1"},
    {"query": "predictions", "matrix": "users", "set": "u5", "offset": 1, "limit": 2, "exclude": ["Ash"]},
    {"query": "predictions", "items": ["yew", "10"], "on": ["oak", "fir", "yew"]},
    {
        "query": "predictions",
        "items": ["elm"],
        "boost": [{"matrix": "tags", "sets": ["conifer", "u1"], "weight": 0.75}],
    },
    {"query": "related_items", "item": "fir"},
    {"query": "sets_for", "item": "oak"},
    {"query": "items_for", "matrix": "users", "set": "u1"},
    {"query": "all_items"},
]


class ReferencePredictor:
    """The state after some operations, assuming that every change has been processed."""

    def __init__(self, matrices, limit):
        self.matrices = matrices
        self.limit = limit
        self.items = set()
        self.sets = {}  # by (matrix, set id)

    def apply_operation(self, operation):
        name = operation["op"]
        if name.startswith("add"):
            self.sets.setdefault((operation["matrix"], operation["set"]), set()).update(operation["items"])
            self.items.update(operation["items"])
        elif name.startswith("delete"):
            for (matrix, set_id), members in self.sets.items():
                if operation.get("matrix", matrix) == matrix and operation.get("set", set_id) == set_id:
                    members.discard(operation["item"])
            if name == "delete_item":
                self.items.discard(operation["item"])
        elif name == "set_limit":
            self.limit = operation["limit"]
        elif name == "clean":
            self.items.clear()
            self.sets.clear()

    def get_neighbours(self, item):
        matrices = [
            (
                SimpleNamespace(**matrix, max_set_size=None, min_common=1, shrink=0),
                [members for (name, _), members in self.sets.items() if name == matrix["name"]],
            )
            for matrix in self.matrices
        ]
        return brute_force.compute_top_k(matrices, item, self.items, self.limit)

    def run_query(self, query):
        containing_sets = {key: members for key, members in self.sets.items() if query.get("item") in members}
        match query["query"]:
            case "similarities":
                return make_page(dict(self.get_neighbours(query["item"])), query)
            case "predictions":
                inputs = query.get("items") or self.sets.get((query["matrix"], query["set"]), ())
                totals = Counter()
                for item in sorted(inputs):
                    totals.update(dict(self.get_neighbours(item)))
                for boost in query.get("boost", ()):
                    for set_id in boost["sets"]:
                        totals.update(dict.fromkeys(self.sets.get((boost["matrix"], set_id), ()), boost["weight"]))
                allowed = set(query.get("on", totals)) - set(inputs)
                return make_page({item: total for item, total in totals.items() if item in allowed}, query)
            case "related_items":
                return sorted(set().union(*containing_sets.values()) - {query["item"]})
            case "sets_for":
                return sorted({set_id for _, set_id in containing_sets})
            case "items_for":
                return sorted(self.sets.get((query["matrix"], query["set"]), ()))
            case "all_items":
                return sorted(self.items)


def make_page(scores, query):
    """Return [item, score] pairs by descending score and id, after the query's `exclude`, `offset` and `limit`."""
    pairs = [[item, round(score, 6)] for item, score in scores.items() if item not in query.get("exclude", ())]
    pairs.sort(key=lambda pair: (pair[1], pair[0].encode()), reverse=True)
    return pairs[query.get("offset", 0) :][: query.get("limit")]


def build_case(name, users, tags, limit, changes=()):
    """`users` and `tags` are each matrix's (weight, measure). `changes` follow the initial load."""
    matrices = [
        {"name": matrix, "weight": weight, "measure": measure}
        for matrix, (weight, measure) in {"users": users, "tags": tags}.items()
    ]
    operations = [
        {"op": "add", "matrix": matrix, "set": set_id, "items": items}
        for matrix, sets in SETS.items()
        for set_id, items in sets.items()
    ]
    operations += [{"op": "process_all"}, *changes]
    reference = ReferencePredictor(matrices, limit)
    for operation in operations:
        reference.apply_operation(operation)
    return {
        "name": name,
        "similarity_limit": limit,
        "matrices": matrices,
        "operations": operations,
        "queries": QUERIES,
        "expected": [reference.run_query(query) for query in QUERIES],
    }


def build_cases():
    return [
        build_case("weighted_sum", (3, "jaccard"), (1, "sorensen"), 128),
        build_case("negative_weight", (1, "cosine"), (-0.5, "jaccard"), None),
        build_case("ties_at_the_limit", (1, "jaccard"), (0, "jaccard"), 2),
        build_case("changes_to_full_lists", (2, "sorensen"), (1, "cosine"), 3, CHANGES),
        build_case("changes_under_union", (1, "union"), (2, "union"), 3, CHANGES),
        build_case("lowered_limit", (1, "jaccard"), (1, "jaccard"), None, [{"op": "set_limit", "limit": 1}]),
        build_case("reuse_after_clean", (1, "jaccard"), (1, "jaccard"), 128, [{"op": "clean"}, *CHANGES]),
    ]


def format_case(case):
    """Return a case as JSON, with one line per field."""
    fields = [f' "{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in case.items()]
    return "{\n" + ",\n".join(fields) + "\n}"


if __name__ == "__main__":
    CASES_PATH.write_text("[\n" + ",\n".join(map(format_case, build_cases())) + "\n]\n", encoding="utf-8")
