"""Features from the attributes of the user, the request and the item."""

import math
from collections.abc import Sequence

import numpy as np

from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.index.catalogue import Catalogue
from feedloom.kernels.types import Floats, Rows
from feedloom.models.model_file import AttributeFeature
from feedloom.ranking.model_features.base import Columns, FeatureGroup
from feedloom.records import convert_to_number, format_attribute_values
from feedloom.storage.labels import hash_attribute_name, hash_attribute_values, hash_tag


class AttributeFeatures(FeatureGroup):
    """The features that `fit` selected for one model. An attribute with several numbers has the lowest."""

    def __init__(self, features: Sequence[AttributeFeature]) -> None:
        super().__init__(sources=())
        self._features = features
        self.names = [feature.name for feature in features]

    def compute_columns(self, context: Context, candidates: Candidates) -> Columns:
        labels = _CandidateLabels(context.catalogue, candidates.rows)
        return {feature.name: _compute_column(context, labels, feature) for feature in self._features}


class _CandidateLabels:
    """The groups of all candidates' tags and attribute values, concatenated."""

    def __init__(self, catalogue: Catalogue, rows: Rows) -> None:
        self._catalogue = catalogue
        self._candidate_count = len(rows)
        self._groups, self._owners = catalogue.list_labels(rows)
        self._keys = catalogue.group_index.keys[self._groups]

    def count_matches(self, label_keys: Sequence[int]) -> Floats:
        """Return how many of `label_keys` each candidate has."""
        is_match = self._keys == label_keys[0] if len(label_keys) == 1 else np.isin(self._keys, label_keys)
        return np.bincount(self._owners[is_match], minlength=self._candidate_count).astype(float)

    def get_numbers(self, attribute: str) -> Floats:
        """Return each candidate's lowest value of `attribute`, or NaN."""
        numbers = self._catalogue.number_index.group_numbers[self._groups]
        is_match = numbers["attribute"] == hash_attribute_name(attribute)
        values = np.full(self._candidate_count, math.nan)
        np.fmin.at(values, self._owners[is_match], numbers["value"][is_match])
        return values


def _compute_column(context: Context, labels: _CandidateLabels, feature: AttributeFeature) -> Floats | float:
    if feature.source == "item":
        if feature.kind == "number":
            return labels.get_numbers(feature.attribute)
        return labels.count_matches(hash_attribute_values(feature.attribute, [feature.operand]))
    attributes = context.user_attributes if feature.source == "user" else context.request_attributes
    texts = format_attribute_values(attributes.get(feature.attribute, []))
    if not texts:
        return math.nan
    match feature.kind:
        case "number":
            return min((number for text in texts if (number := convert_to_number(text)) is not None), default=math.nan)
        case "equals":
            return float(feature.operand in texts)
        case "matches":
            return labels.count_matches(hash_attribute_values(feature.operand, texts))
        case "matches_tags":
            return labels.count_matches([hash_tag(text) for text in texts])
