"""Frequency caps and the `history` nominator: the rules for serving an item to a user again."""

from collections.abc import Sequence

import numpy as np

from feedloom.components.context import Context
from feedloom.components.nominator import Nominator
from feedloom.config.schema import FrequencyCap, SurfaceSettings
from feedloom.config.types import format_duration
from feedloom.filtering.exposure import CAP_LOG_FIELD
from feedloom.filtering.repetition import allow_repeats, hold_items
from feedloom.filtering.serving_log import get_timed_keys
from feedloom.kernels.types import NO_KEYS, Keys
from feedloom.nomination.history import HistoryNominator


class RepetitionRules:
    """The rules of one surface. `nominators` includes its fallbacks."""

    def __init__(self, settings: SurfaceSettings, nominators: Sequence[Nominator]) -> None:
        self._nominators = nominators
        self._surface_cap = settings.frequency_cap
        self._nominator_caps = {
            nominator.name: nominator.frequency_cap for nominator in nominators if nominator.frequency_cap
        }
        self._history_nominators = [
            nominator for nominator in nominators if isinstance(nominator, HistoryNominator) and not settings.repeats
        ]
        self.is_empty = not (self._surface_cap or self._nominator_caps or self._history_nominators)

    def apply_rules(self, context: Context) -> None:
        """Replace `context.request_state`, and set `context.nominator_exclusions`."""
        repeatable_keys = self._find_repeatable_keys(context)
        if len(repeatable_keys):
            context.request_state = allow_repeats(context.request_state, repeatable_keys)
        if self._surface_cap and len(capped_keys := _find_capped_keys(context, self._surface_cap)):
            context.request_state = hold_items(context.request_state, capped_keys)
        exclusions = {}
        for nominator in self._nominators:
            keys = NO_KEYS if isinstance(nominator, HistoryNominator) else repeatable_keys
            if cap := self._nominator_caps.get(nominator.name):
                keys = np.concatenate([keys, _find_capped_keys(context, cap)])
            if len(keys):
                exclusions[nominator.name] = keys
        context.nominator_exclusions = exclusions

    def describe_surface_cap(self, context: Context, row: int) -> str | None:
        """Return an explanation if the item at `row` has reached the surface's cap."""
        return _describe_reached_cap(context, row, self._surface_cap, "the surface") if self._surface_cap else None

    def describe_nominator_cap(self, context: Context, row: int) -> str | None:
        """Return an explanation if the item at `row` has reached the cap of a nominator."""
        for name, cap in self._nominator_caps.items():
            if detail := _describe_reached_cap(context, row, cap, f"the nominator {name!r}"):
                return detail
        return None

    def _find_repeatable_keys(self, context: Context) -> Keys:
        """Return the keys of the items that `history` can nominate, and of their originals."""
        if not self._history_nominators:
            return NO_KEYS
        rows = np.concatenate([nominator.score_items(context)[0] for nominator in self._history_nominators])
        return np.concatenate([context.catalogue.items["key"][rows], context.catalogue.get_exposure_keys(rows)])


def _find_capped_keys(context: Context, cap: FrequencyCap) -> Keys:
    """Return the keys of the items that were served to the user at least `cap.count` times within `cap.window`."""
    servings = get_timed_keys(context.exposure_document, CAP_LOG_FIELD, context.now - cap.window)
    keys = np.sort(servings[:, 0])
    later_keys = keys[cap.count - 1 :]
    capped_keys: Keys = later_keys[later_keys == keys[: len(later_keys)]]  # may have duplicates
    return capped_keys


def _describe_reached_cap(context: Context, row: int, cap: FrequencyCap, owner: str) -> str | None:
    (root_key,) = context.catalogue.get_exposure_keys(np.array([row], np.int32))
    if not np.isin([root_key, context.catalogue.items["key"][row]], _find_capped_keys(context, cap)).any():
        return None
    return f"it has reached the frequency_cap of {owner}: count {cap.count} in {format_duration(cap.window)}"
