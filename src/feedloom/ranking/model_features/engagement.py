"""The engagement rates of the item, its author and its tags."""

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.ranking.engagement_rates import apply_engagement_rates, compute_confidence
from feedloom.ranking.model_features.base import Columns, FeatureGroup


class EngagementFeatures(FeatureGroup):
    """The factor by which engagement rates multiply a blend's score, without sampling. It is 1 without feedback."""

    names = ("engagement_lift",)

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        lifts = np.ones(len(candidates.rows))
        if compute_confidence(context.feedback):
            # A constant confidence keeps the feature's scale the same in training and in serving.
            lifts = apply_engagement_rates(
                context, candidates.rows, lifts, confidence=1.0, rate_weight=1.0, sampling_weight=0.0
            )
        return {"engagement_lift": lifts}
