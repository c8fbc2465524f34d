"""A surface with its components built, ready to serve."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from feedloom.components.base import Component, FeedbackReads
from feedloom.components.context import Context
from feedloom.components.nominator import Nominator, Outcome
from feedloom.components.ranking import Filter, Ranker, Rule
from feedloom.config.conditions import Condition, parse_where
from feedloom.config.schema import Boost, FrequencyCap, RerankSettings, SurfaceSettings, Table
from feedloom.engine.repetition import RepetitionRules
from feedloom.engine.variants import TrafficSplit
from feedloom.errors import InputError, suggest_name
from feedloom.filtering.exposure import ExposureScope
from feedloom.kernels.types import NO_KEYS, NO_SCORES, Keys, Scores
from feedloom.nomination.runner import BoundNominator
from feedloom.ranking.rerank import Reranker, SlotAllocation
from feedloom.ranking.simple import NewestRanker
from feedloom.storage.feedback_rows import encode_page_flags
from feedloom.storage.pages import Traffic

# The candidate sources that are not nominators:
PINNED = "pinned"
SUPPLIED = "supplied"

_STATE_TTL_MARGIN_SECONDS = 3600


class StatefulNominator(NamedTuple):
    """A nominator that keeps state for each user."""

    position: int
    name: str
    remember: Callable[[Context, Outcome], bytes]
    ttl_seconds: int  # of the stored state


@dataclass(slots=True)
class CompiledSurface:
    """A surface or variant with its components built, and the values that requests derive from them cached."""

    settings: SurfaceSettings
    configured_nominators: Sequence[Nominator]
    configured_fallbacks: Sequence[Nominator]
    filters: Sequence[Filter]
    ranker: Ranker
    rules: Sequence[Rule]
    variant: str | None = None
    variants: Sequence[CompiledSurface] = ()
    live_artifacts: Sequence[str] = ()  # the names of those that each request refreshes
    traffic: Traffic = ()  # of a variant: the split that it is part of
    config_version: str = ""  # of the configuration that it belongs to
    # Derived, once, from the above:
    nominators: list[Nominator] = field(init=False)  # those with a non-zero weight
    fallbacks: list[Nominator] = field(init=False)
    bound_nominators: list[BoundNominator] = field(init=False)
    names: list[str] = field(init=False)
    reasons: list[str] = field(init=False)
    weights: Scores = field(init=False)
    stateful_nominators: list[StatefulNominator] = field(init=False)
    reranker: Reranker = field(init=False)
    slot_allocation: SlotAllocation = field(init=False)
    _quota_factors: Keys = field(init=False)  # the result of `compute_quotas` for a limit of 1
    in_time_order: bool = field(init=False)
    can_drop_candidates: bool = field(init=False)  # by a filter, or by a score of -inf
    traffic_split: TrafficSplit = field(init=False)
    reads_feedback: FeedbackReads = field(init=False)
    repetition_rules: RepetitionRules | None = field(init=False)
    frequency_caps: list[FrequencyCap] = field(init=False)  # its own and its nominators'; if any, it counts servings
    page_flags: int = field(init=False)  # of its pages' stamps
    # Copies of the settings that every request reads, because slots are several times faster than pydantic fields:
    exposure: str = field(init=False)
    exposure_scope: ExposureScope = field(init=False)
    experiment: str | None = field(init=False)
    candidates: int = field(init=False)
    repeats: bool = field(init=False)
    include_own: bool = field(init=False)
    conditions: list[Condition] = field(init=False)  # of `where`
    max_age: float = field(init=False)
    max_distance: float = field(init=False)
    pins: dict[str, int] = field(init=False)
    boosts: list[Boost] = field(init=False)

    def __post_init__(self) -> None:
        settings = self.settings
        self.exposure = settings.exposure
        self.exposure_scope = ExposureScope.from_name(settings.exposure_scope)
        self.experiment = settings.experiment
        self.page_flags = encode_page_flags(settings.exposure)
        self.candidates = settings.candidates
        self.repeats = settings.repeats
        self.include_own = settings.include_own
        self.conditions = parse_where(settings.where) if settings.where else []
        self.max_age = settings.max_age or math.inf
        self.max_distance = settings.max_distance or math.inf
        self.pins = settings.rerank.pins
        self.boosts = settings.rerank.boosts
        self.nominators = [nominator for nominator in self.configured_nominators if nominator.weight]
        disabled_names = {nominator.name for nominator in self.configured_nominators if not nominator.weight}
        self.fallbacks = [nominator for nominator in self.configured_fallbacks if nominator.name not in disabled_names]
        rules = RepetitionRules(settings, [*self.nominators, *self.fallbacks])
        self.repetition_rules = None if rules.is_empty else rules
        caps = [nominator.frequency_cap for nominator in (*self.configured_nominators, *self.configured_fallbacks)]
        self.frequency_caps = [cap for cap in (settings.frequency_cap, *caps) if cap]
        self.bound_nominators = [BoundNominator(nominator) for nominator in self.nominators]
        self.names = [nominator.name for nominator in self.nominators]
        self.reasons = [nominator.reason for nominator in self.nominators]
        components: list[Component] = [*self.nominators, *self.fallbacks, *self.filters, self.ranker, *self.rules]
        self.reads_feedback = max(component.reads_feedback for component in components)
        self.weights = np.array([nominator.weight for nominator in self.nominators], float)
        self.stateful_nominators = [
            StatefulNominator(
                position=index,
                name=nominator.name,
                remember=nominator.remember,
                ttl_seconds=math.ceil(nominator.remembers_for) + _STATE_TTL_MARGIN_SECONDS,
            )
            for index, nominator in enumerate(self.nominators)
            if type(nominator).remember is not Nominator.remember
        ]
        self.reranker = Reranker(settings.rerank)
        self.slot_allocation = _allocate_slots(self.nominators)
        has_shares = len(self.slot_allocation.share_sources) > 0
        has_quota = [bool(has_shares or nominator.slots or nominator.min_share) for nominator in self.nominators]
        self._quota_factors = 2 * np.array(has_quota, np.int64) if any(has_quota) else NO_KEYS
        self.traffic_split = TrafficSplit(
            {name: variant.traffic for name, variant in settings.variants.items()} if self.variants else {}
        )
        for variant in self.variants:
            variant.traffic = tuple((name, options.traffic) for name, options in settings.variants.items())
        self.can_drop_candidates = bool(self.filters or self.rules) or self.ranker.can_drop_candidates
        self.in_time_order = (
            isinstance(self.ranker, NewestRanker)
            and self.settings.rerank == RerankSettings()
            and not (self.fallbacks or self.filters or self.rules or len(self.slot_allocation.slots))
            and [nominator.in_time_order for nominator in self.nominators] == [True]
        )

    def get_variant(self, name: str) -> CompiledSurface:
        """Return the variant `name`, even if it has no traffic."""
        variants = {str(variant.variant): variant for variant in self.variants}
        if name not in variants:
            hint = suggest_name(name, variants) if variants else "it has no variants"
            raise InputError(f"variant: the surface has no variant {name!r:.80}; {hint}")
        return variants[name]

    def with_weights(self, weights: Mapping[str, float]) -> CompiledSurface:
        """Return a copy in which the named nominators have these `weights`."""
        names = [nominator.name for nominator in self.configured_nominators]
        for name in weights:
            if name not in names:
                raise InputError(f"weights: the surface has no nominator {name!r:.80}; {suggest_name(name, names)}")
        reweighted = [
            nominator.model_copy(update={"weight": weights.get(nominator.name, nominator.weight)})
            for nominator in self.configured_nominators
        ]
        return replace(self, configured_nominators=reweighted)

    def compute_quotas(self, limit: int) -> Keys:
        """Return how many items of each nominator the merger must keep to satisfy shares and slots."""
        return self._quota_factors * limit if len(self._quota_factors) else NO_KEYS

    def dump_config(self) -> Table:
        """Return the surface's table, including its components' default options."""

        def dump_component(component: Component) -> Table:
            excluded_fields = {"deadline"} if component.inline else set()
            return {"kind": component.kind} | component.model_dump(
                mode="json", exclude_none=True, exclude=excluded_fields, fallback=lambda value: type(value).__name__
            )

        table = self.settings.model_dump(mode="json", exclude_none=True, fallback=lambda value: type(value).__name__)
        table["nominators"] = {component.name: dump_component(component) for component in self.configured_nominators}
        table["filters"] = {component.name: dump_component(component) for component in self.filters}
        table["rerank"]["rules"] = {component.name: dump_component(component) for component in self.rules}
        return table | {
            "ranker": dump_component(self.ranker),
            "variants": {variant.variant: variant.dump_config() for variant in self.variants},
        }


def _allocate_slots(nominators: Sequence[Nominator]) -> SlotAllocation:
    """Return the nominators' shares and reserved slots, with each set of nominators encoded as a bit mask.

    If only some nominators have a share, shares are fractions of the page, and the others divide the remainder.
    """
    shares = {1 << index: nominator.share for index, nominator in enumerate(nominators) if nominator.share}
    remainder = 1 - math.fsum(shares.values())
    if 0 < len(shares) < len(nominators) and remainder > 1e-9:
        shares[(1 << len(nominators)) - 1 - sum(shares)] = remainder
    slots = np.zeros(max((slot for nominator in nominators for slot in nominator.slots), default=0), np.int64)
    for index, nominator in enumerate(nominators):
        slots[[slot - 1 for slot in nominator.slots]] |= 1 << index
    min_shares = np.array([nominator.min_share or 0 for nominator in nominators], float)
    return SlotAllocation(
        share_sources=np.array(list(shares), np.int64),
        shares=np.array(list(shares.values()), float),
        slots=slots,
        min_shares=min_shares if min_shares.any() else NO_SCORES,
    )
