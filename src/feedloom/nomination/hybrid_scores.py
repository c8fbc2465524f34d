"""Rescoring by both text and embeddings, so that the candidates of either nominator are on one scale."""

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.index.text_index import TEXT_INDEX
from feedloom.index.text_scoring import compute_similarities, create_query, select_text_seeds
from feedloom.kernels.types import Rows, Scores

POPULARITY_HALF_LIFE = 3650 * 86400.0  # seconds; an item's lasting popularity predicts relevance better than a trend
RETRIEVAL_FACTOR = 3  # a hybrid nominator rescores this many times its limit
_MAX_SEED_COUNT = 20


def rescore_nominations(
    context: Context, nominations: Nominations, seeds: Rows, weights: Scores, popularity_exponent: float, limit: int
) -> Nominations:
    """Select `limit` items by the mean of their text and embedding similarities, times `(1 + users) ** exponent`.

    Each similarity is a weighted mean over the seeds, and a candidate without one of them gets the other. Returns
    `nominations` unchanged unless the seeds have both text and an embedding.
    """
    table = context.catalogue.embeddings
    text_arrays = context.get_artifact(TEXT_INDEX).arrays
    if table is None or text_arrays is None:
        return nominations
    items = context.catalogue.items
    text_seeds, text_weights = select_text_seeds(text_arrays, items, seeds, weights, _MAX_SEED_COUNT)
    vector_indices = np.flatnonzero(table.has_vectors(seeds) & (weights > 0))[:_MAX_SEED_COUNT]
    if not len(text_seeds) or not len(vector_indices):
        return nominations
    rows = nominations.rows
    text_scores = compute_similarities(text_arrays, items, create_query(text_arrays, text_seeds), rows)
    text_scores = text_scores @ (text_weights / text_weights.sum())
    vector_weights = weights[vector_indices]
    cosines = (vector_weights / vector_weights.sum()) @ table.compute_centred_similarities(seeds[vector_indices], rows)
    scores = (np.fmin(text_scores, cosines) + np.fmax(text_scores, cosines)) / 2  # both skip NaN
    if popularity_exponent:
        user_counts = context.get_popularity_table(POPULARITY_HALF_LIFE, people=True).get_values(rows, context.now)
        scores *= np.where(scores > 0, (1 + np.maximum(user_counts, 0)) ** popularity_exponent, 1)
    return context.best(rows, scores, limit)
