"""How the candidate's text matches that of the request's items, or else of the user's recent items."""

import math

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.index.text_index import TEXT_INDEX
from feedloom.index.text_scoring import compute_similarities, create_query, select_text_seeds
from feedloom.ranking.model_features.base import HALF_LIVES, Columns, FeatureGroup

_MAX_RECENT_ITEMS = 50
_MAX_SEEDS = 20


class TextFeatures(FeatureGroup):
    """The weighted mean and the maximum of the similarities to the seeds, and the similarity to the latest seed."""

    names = ("text_mean", "text_max", "text_last")

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        arrays = context.get_artifact(TEXT_INDEX).arrays
        if arrays is None:
            return dict.fromkeys(self.names, math.nan)
        items = context.catalogue.items
        if len(context.items):
            rows = context.items
            weights = np.ones(len(rows))
        else:
            rows, weights = context.recent_items(_MAX_RECENT_ITEMS, HALF_LIVES["14d"])
        seeds, weights = select_text_seeds(arrays, items, rows, weights, _MAX_SEEDS)
        if not len(seeds):
            return dict.fromkeys(self.names, math.nan)
        similarities = compute_similarities(arrays, items, create_query(arrays, seeds), candidates.rows)
        return {
            "text_mean": (similarities * weights).sum(axis=1) / weights.sum(),
            "text_max": similarities.max(axis=1),
            "text_last": similarities[:, 0],
        }
