"""The file format of a learned ranker. It is JSON, so loading a model runs no code."""

from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from feedloom.config import Settings
from feedloom.config.loading import describe_errors

# Inference stores a leaf index, and a feature's bin, in one byte.
MAX_LEAF_COUNT = 256
MAX_THRESHOLD_COUNT = 255

_Threshold = Annotated[float, Field(ge=-1e38, le=1e38)]
_LeafValue = Annotated[float, Field(ge=-1e6, le=1e6)]


class Tree(Settings):
    """A regression tree, as a sequence of splits. Every candidate starts in leaf 0.

    Split i is (leaf, feature, threshold). It moves the candidates in that leaf whose feature exceeds the threshold to
    leaf i + 1.
    """

    splits: list[tuple[int, int, _Threshold]]
    leaves: Annotated[list[_LeafValue], Field(max_length=MAX_LEAF_COUNT)]

    @model_validator(mode="after")
    def _check_structure(self) -> Self:
        if len(self.leaves) != len(self.splits) + 1:
            raise ValueError(
                f"a tree must have one leaf more than splits, not {len(self.leaves)} and {len(self.splits)}"
            )
        for index, (leaf, _, _) in enumerate(self.splits):
            if not 0 <= leaf <= index:
                raise ValueError(f"split {index} divides a leaf that does not exist yet: {leaf} is not in 0 to {index}")
        return self


class AttributeFeature(Settings):
    """A feature from one attribute of the user, the request or the item.

    By `kind`, it is the attribute's number; whether it has the value `operand`; or how many of its values the item has,
    in its attribute `operand` or as tags.
    """

    source: Literal["user", "request", "item"]
    attribute: str
    kind: Literal["number", "equals", "matches", "matches_tags"]
    operand: str = ""

    @property
    def name(self) -> str:
        return f"{self.source}[{self.attribute!r}].{self.kind}" + (f"({self.operand!r})" if self.operand else "")


class RankerModel(Settings):
    """One tree ensemble, `trees`, or one for each of `objectives`. An ensemble outputs the sum of its leaves."""

    format: Literal[1] = 1
    fitted_until: float | None = None  # Unix seconds; all training events are earlier
    sources: list[str]  # the names of the nominators that have features
    custom: list[str]  # the names of the plug-in features
    attributes: list[AttributeFeature] = Field(default_factory=list)
    features: list[str]  # a split refers to a feature by its index here
    trees: list[Tree]
    objectives: dict[str, list[Tree]] = Field(default_factory=dict)  # by event type; the output is its log odds

    @model_validator(mode="after")
    def _check_ensembles(self) -> Self:
        if self.trees and self.objectives:
            raise ValueError("a model has either trees or objectives, not both")
        for trees in (self.trees, *self.objectives.values()):
            self._check_splits(trees)
        return self

    def _check_splits(self, trees: list[Tree]) -> None:
        thresholds_by_feature: defaultdict[int, set[float]] = defaultdict(set)
        for tree in trees:
            for _, feature, threshold in tree.splits:
                thresholds_by_feature[feature].add(threshold)
        for feature, thresholds in thresholds_by_feature.items():
            if not 0 <= feature < len(self.features):
                raise ValueError(
                    f"a split uses a feature that is not listed: index {feature}, with {len(self.features)} features"
                )
            if len(thresholds) > MAX_THRESHOLD_COUNT:
                raise ValueError(
                    f"the feature {self.features[feature]!r} has {len(thresholds)} thresholds; "
                    f"the maximum is {MAX_THRESHOLD_COUNT}"
                )

    def list_split_features(self) -> set[str]:
        """Return the names of the features on which some tree splits."""
        trees = chain(self.trees, *self.objectives.values())
        return {self.features[feature] for tree in trees for _, feature, _ in tree.splits}

    @classmethod
    def parse_content(cls, content: bytes, path: Path) -> Self:
        """Return the model in `content`. Raises a ValueError that names `path` if it is invalid."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            field_path, message = next(describe_errors(cls, error))
            detail = f"{field_path}: {message}" if field_path else message
            raise ValueError(f"{path} is not a model that this feedloom reads: {detail}") from None
