"""Replays recorded operations, and compares each query's result with the recorded one, ties included."""

import json

import pytest

from feedloom import Matrix, Predictor
from tests.predictor.golden_cases import CASES_PATH, build_cases


def apply_operation(predictor, operation):
    match operation["op"]:
        case "add" | "add_and_process":
            process = operation["op"] == "add_and_process"
            predictor.add_to_matrix(operation["matrix"], operation["set"], *operation["items"], process=process)
        case "process_all":
            predictor.process()
        case "process_items":
            predictor.process_items(*operation["items"])
        case "delete_pair":
            predictor.delete_pair_from_matrix(operation["matrix"], operation["set"], operation["item"])
        case "delete_from_matrix":
            predictor.delete_from_matrix(operation["matrix"], operation["item"])
        case "delete_item":
            predictor.delete_item(operation["item"])
        case "set_limit":
            predictor.limit = operation["limit"]
            predictor.ensure_similarity_limit_is_obeyed()
        case "clean":
            predictor.clean()
        case _:
            pytest.fail(f"unknown operation {operation}")


def run_query(predictor, query):
    options = {"offset": query.get("offset", 0), "limit": query.get("limit"), "exclusion_set": query.get("exclude", ())}
    match query["query"]:
        case "similarities":
            return predictor.similarities_for(query["item"], with_scores=True, **options)
        case "predictions":
            boosts = {
                boost["matrix"]: {"values": boost["sets"], "weight": boost.get("weight", 1)}
                for boost in query.get("boost", ())
            }
            options |= {"matrix_label": query.get("matrix"), "item_set": query.get("items"), "on": query.get("on")}
            return predictor.predictions_for(query.get("set"), boost=boosts, with_scores=True, **options)
        case method:
            return getattr(predictor, method)(*[query[key] for key in ("item", "matrix", "set") if key in query])


def assert_cases_are_reproduced(client, path):
    cases = json.loads(path.read_text(encoding="utf-8"))
    assert cases
    for case in cases:
        is_union = case.get("technique") == "union"
        matrices = {
            matrix["name"]: Matrix(matrix["weight"], "union" if is_union else matrix["measure"])
            for matrix in case["matrices"]
        }
        predictor = Predictor(client, case["name"], matrices=matrices, limit=case["similarity_limit"])
        for operation in case["operations"]:
            apply_operation(predictor, operation)
        for query, expected in zip(case["queries"], case["expected"], strict=True):
            if query["query"] in ("similarities", "predictions"):
                expected = [(item, pytest.approx(score, rel=1e-5)) for item, score in expected]
            assert run_query(predictor, query) == expected, (case["name"], query)


def test_the_shipped_cases_are_reproduced(client):
    assert_cases_are_reproduced(client, CASES_PATH)


def test_the_shipped_cases_equal_brute_force():
    assert json.loads(CASES_PATH.read_text(encoding="utf-8")) == build_cases()


def test_the_cases_recorded_from_the_gem_are_reproduced(client, external_data_directory):
    assert_cases_are_reproduced(client, external_data_directory / "predictor" / "golden.json")
