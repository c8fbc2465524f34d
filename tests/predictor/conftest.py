import pytest

from feedloom import Matrix, Predictor


@pytest.fixture
def make_predictor(client):
    """Creates a processed Predictor with one matrix, "m". Each keyword is a set, and each character of it an item."""

    def make_predictor(limit=128, measure="jaccard", name="core", **sets):
        predictor = Predictor(client, name, matrices={"m": Matrix(measure=measure)}, limit=limit)
        for set_id, items in sets.items():
            predictor.add_to_matrix("m", set_id, *items)
        predictor.process()
        return predictor

    return make_predictor
