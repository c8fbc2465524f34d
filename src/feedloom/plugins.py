"""Everything that a custom nominator, filter, ranker or re-rank rule needs."""

from feedloom.builder.artifact import Artifact
from feedloom.builder.basket_artifact import BasketArtifact
from feedloom.builder.dataset import BuildDataset
from feedloom.components.candidates import Candidates
from feedloom.components.context import Context
from feedloom.components.nominations import Nominations
from feedloom.components.nominator import Nominator, Outcome
from feedloom.components.ranking import Feature, Filter, Ranker, Rule
from feedloom.components.registry import register
from feedloom.config import Count, Duration, Weight

__all__ = [
    "Artifact",
    "BasketArtifact",
    "BuildDataset",
    "Candidates",
    "Context",
    "Count",
    "Duration",
    "Feature",
    "Filter",
    "Nominations",
    "Nominator",
    "Outcome",
    "Ranker",
    "Rule",
    "Weight",
    "register",
]
