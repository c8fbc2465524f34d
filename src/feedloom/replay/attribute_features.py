"""Selects the attribute features of a learned ranker from the values that occur in its training data."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from feedloom.models.model_file import AttributeFeature
from feedloom.records import Attributes, Item, convert_to_number, format_attribute_values

type _Source = Literal["user", "request", "item"]
type _ValueCounts = dict[str, Counter[str]]  # by attribute name, and then by the value's text

_MAX_ATTRIBUTE_COUNT = 12  # for each source
_MAX_VALUE_COUNT = 8  # for each attribute
_MAX_MATCH_COUNT = 16  # for each source
_MIN_OCCURRENCES = 10  # a rarer value has no feature, so that a model file names no individual


def select_attribute_features(
    users: Iterable[Attributes], requests: Iterable[Attributes], items: Sequence[Item]
) -> list[AttributeFeature]:
    """Return the features for these attributes. There are none unless a user or a request has an attribute."""
    counts_by_source: dict[_Source, _ValueCounts] = {"user": _count_values(users), "request": _count_values(requests)}
    if not any(counts_by_source.values()):
        return []
    item_counts = _count_values(item.attributes or {} for item in items)
    tags = {str(tag).casefold() for item in items for tag in item.tags}
    features = _list_value_features("item", item_counts)
    for source, counts in counts_by_source.items():
        features += _list_value_features(source, counts)
        features += _list_match_features(source, counts, item_counts, tags)[:_MAX_MATCH_COUNT]
    return features


def _count_values(attribute_sets: Iterable[Mapping[str, Any]]) -> _ValueCounts:
    """Count the values of the _MAX_ATTRIBUTE_COUNT most frequent attributes."""
    counts: _ValueCounts = defaultdict(Counter)
    for attributes in attribute_sets:
        for name, values in attributes.items():
            counts[name].update(format_attribute_values(values))
    names = sorted(counts, key=lambda name: (-counts[name].total(), name))
    return {name: counts[name] for name in names[:_MAX_ATTRIBUTE_COUNT]}


def _list_value_features(source: _Source, counts: _ValueCounts) -> list[AttributeFeature]:
    """Return one feature for each numeric attribute, and one for each frequent value of the others."""
    features = []
    for name, value_counts in counts.items():
        if all(convert_to_number(text) is not None for text in value_counts):
            features.append(AttributeFeature(source=source, attribute=name, kind="number"))
        else:
            features += [
                AttributeFeature(source=source, attribute=name, kind="equals", operand=text)
                for text, count in value_counts.most_common(_MAX_VALUE_COUNT)
                if count >= _MIN_OCCURRENCES
            ]
    return features


def _list_match_features(
    source: _Source, counts: _ValueCounts, item_counts: _ValueCounts, tags: set[str]
) -> list[AttributeFeature]:
    """Return a feature for each attribute that shares a value with an item attribute, or with a case-folded tag."""
    features = []
    for name, value_counts in counts.items():
        if not tags.isdisjoint(map(str.casefold, value_counts)):
            features.append(AttributeFeature(source=source, attribute=name, kind="matches_tags"))
        features += [
            AttributeFeature(source=source, attribute=name, kind="matches", operand=item_name)
            for item_name, item_value_counts in item_counts.items()
            if not value_counts.keys().isdisjoint(item_value_counts)
        ]
    return features
