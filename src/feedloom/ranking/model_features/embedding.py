"""The cosine similarity of the candidate's embedding to those of the request's items, or else of the user's history."""

import math

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.kernels.types import Floats
from feedloom.ranking.model_features.base import HALF_LIVES, Columns, FeatureGroup

_MAX_SEED_COUNT = 20


class EmbeddingFeatures(FeatureGroup):
    """`mean` is weighted by the seeds' decayed event weights, and `disliked` is the maximum over negative seeds."""

    names = ("embedding_mean", "embedding_max", "embedding_last", "embedding_disliked")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        columns: dict[str, float | Floats] = dict.fromkeys(self.names, math.nan)
        table = context.catalogue.embeddings
        if table is None:
            return columns
        if len(context.items):
            seeds = context.items[:_MAX_SEED_COUNT]
            weights = np.ones(len(seeds))
        else:
            seeds, weights = context.recent_items(_MAX_SEED_COUNT, HALF_LIVES["14d"])
        has_vector = table.has_vectors(seeds)
        weights = weights[has_vector]
        cosines = table.compute_similarities(seeds[has_vector], candidates.rows)
        if (is_positive := weights > 0).any():
            positive_cosines = cosines[is_positive]
            columns["embedding_mean"] = weights[is_positive] @ positive_cosines / weights[is_positive].sum()
            columns["embedding_max"] = positive_cosines.max(axis=0)
            columns["embedding_last"] = positive_cosines[0]
        if (is_negative := weights < 0).any():
            columns["embedding_disliked"] = cosines[is_negative].max(axis=0)
        return columns
