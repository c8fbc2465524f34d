"""The learned blend's three features of each source, and their coefficients before training.

`nominated` is 1, `rank` is the merger's normalised score, and `score` is the log of the source's own score relative to
its usual one, which tells a confident list from a weak one. All are 0 for an item that the source did not nominate.
"""

import math

import numpy as np

from feedloom.filtering.nominations import NOMINATION_DTYPE, normalise_score
from feedloom.kernels.jit import compile_kernel
from feedloom.kernels.types import BYTES, FLOAT64_ARRAY, INT64_ARRAY, Floats, Offsets
from feedloom.models.blend_model import BlendModel
from feedloom.ranking.blend_factors import FeatureMatrix, compute_log1p

SOURCE_FEATURES = "nominated", "rank", "score"
NOMINATED, RANK, SCORE = range(len(SOURCE_FEATURES))
PERSONAL_COEFFICIENT = 1.5  # of `rank`, in log odds, for a kind of nominator that is not listed below
_RANK_COEFFICIENTS = {
    "best_sellers": 0.5,
    "cache": 0.2,
    "fresh": 0.5,
    "geohash": 0.5,
    "gravity": 0.75,
    "interacted_author": 0.75,
    "session_knn": 0.75,
    "similar_author": 0.5,
    "tag_affinity": 0.75,
    "trending": 0.75,
}
_DECLARED_KINDS = "subscribed_author", "interests"  # the user asked for these items, so they are always favoured
_UNPERSONALISED_KINDS = "best_sellers", "cache", "fresh", "trending"
_PERSONAL_EXPOSURE_BIAS = 0.9


def list_feature_names(source: str) -> list[str]:
    return [f"{source}.{feature}" for feature in SOURCE_FEATURES]


def get_fixed_coefficients(kind: str) -> list[float]:
    """Return the coefficients of SOURCE_FEATURES for a nominator of `kind`, before training."""
    return [0.0, _RANK_COEFFICIENTS.get(kind, PERSONAL_COEFFICIENT), 0.0]


def get_exposure_bias(kind: str) -> float:
    """Return the fraction of a source's coefficients that engagement rates replace, as it reflects what was shown."""
    if kind in _DECLARED_KINDS:
        return 0.0
    return 1.0 if kind in _UNPERSONALISED_KINDS else _PERSONAL_EXPOSURE_BIAS


def get_min_coefficients(kind: str) -> list[float]:
    """Return the lower bounds of the coefficients of SOURCE_FEATURES. A better rank or score never lowers an item."""
    return [0.0, 0.5, 0.0] if kind in _DECLARED_KINDS else [-math.inf, 0.0, 0.0]


def compute_source_effects(model: BlendModel) -> dict[str, float]:
    """Return the log odds that each learned source adds to its first item, if that has the source's mean score."""
    effects = {}
    for source in model.score_scales:
        nominated, rank, score = (model.coefficients[name] for name in list_feature_names(source))
        effects[source] = nominated + rank + score * math.log(2)
    return effects


@compile_kernel(BYTES, INT64_ARRAY, FLOAT64_ARRAY, checked=False)
def compute_nomination_features(packed: bytes, offsets: Offsets, score_scales: Floats) -> FeatureMatrix:
    """Return SOURCE_FEATURES for each entry of the concatenated lists, with shape (3, entries).

    A terminator's are 0. So `offsets[source] + rank` is a valid index for a rank of -1 too.
    """
    entries = np.frombuffer(packed, NOMINATION_DTYPE)
    features = np.zeros((3, len(entries)), np.float32)
    for source, score_scale in enumerate(score_scales):
        start = offsets[source]
        stop = offsets[source + 1] - 1
        first_tied = start
        for i in range(start, stop):
            score = entries[i].score
            first_tied = first_tied if score == entries[first_tied].score else i
            features[NOMINATED, i] = 1
            features[RANK, i] = normalise_score(
                score, first_tied - start, entries[stop - 1].score, entries[start].score
            )
            features[SCORE, i] = compute_log1p(score / score_scale)
    return features
