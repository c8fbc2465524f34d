"""An exact record of exposures, against which the engine's Bloom filter is measured."""

from collections import defaultdict

from feedloom.config import IMPRESSION
from feedloom.engine import Page
from feedloom.engine.compiled_surface import CompiledSurface
from feedloom.nomination.cache import CacheNominator
from feedloom.records import Event
from feedloom.replay.results import ExposureMetrics
from feedloom.replay.schedule import EvaluationRequest
from feedloom.replay.simulator import Simulator
from feedloom.replay.timeline import iterate_events

_MAX_RETENTION_FACTOR = 1.25  # the filter expires whole slices, so an exposure may last this multiple of the window


class ExposureAudit:
    """Accumulates `ExposureMetrics` over the pages that one simulator serves."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._window_seconds = simulator.engine.config.exposure.window
        self._exposure_times: dict[object, dict[str, float]] = defaultdict(dict)  # the latest, by user and item
        self._original_ids = {str(item.id): str(item.original) for item in simulator.timeline.items if item.original}
        self._loaded_impression_count = 0
        self._entry_count = 0
        self._repeat_count = 0
        self._false_positive_count = 0
        self._cache_entry_count = 0
        self._cache_hit_count = 0

    def record_page(
        self, request: EvaluationRequest, surface: CompiledSurface, page: Page, filtered_items: list[str]
    ) -> None:
        """Count a served page. `filtered_items` are the relevant items that were in the Bloom filter before it."""
        self._load_impressions(request.position.time)
        cache_names = {nominator.name for nominator in surface.nominators if isinstance(nominator, CacheNominator)}
        cached_items = [entry.id for entry in page.entries if not cache_names.isdisjoint(entry.sources)]
        max_retention = _MAX_RETENTION_FACTOR * self._window_seconds
        self._entry_count += len(page.entries)
        self._repeat_count += sum(self._was_exposed(request, item, self._window_seconds) for item in page.ids)
        self._false_positive_count += sum(
            not self._was_exposed(request, item, max_retention) for item in filtered_items
        )
        self._cache_entry_count += len(cached_items)
        self._cache_hit_count += len(set(cached_items).intersection(request.relevant_items))

        needs_impressions = surface.settings.exposure == "impressed"
        if needs_impressions and len(self._simulator.timeline.impressions):
            return
        # Without logged impressions to rely on, assume that the user saw the whole page.
        time = request.position.time
        impressions = [Event(user=str(request.user), item=item, type=IMPRESSION, time=time) for item in page.ids]
        for impression in impressions:
            self._record_exposure(impression)
        if needs_impressions:
            self._simulator.engine.record(impressions)

    def get_metrics(self) -> ExposureMetrics:
        entry_count = max(self._entry_count, 1)
        return ExposureMetrics(
            repeat_rate=self._repeat_count / entry_count,
            false_positive_losses=self._false_positive_count,
            cache_share=self._cache_entry_count / entry_count,
            cache_hits=self._cache_hit_count,
        )

    def _load_impressions(self, time: float) -> None:
        """Record the log's impressions before `time` that are not recorded yet."""
        timeline = self._simulator.timeline
        stop = timeline.count_impressions_before(time)
        for impression in iterate_events(timeline.impressions, self._loaded_impression_count, stop):
            self._record_exposure(impression)
        self._loaded_impression_count = stop

    def _record_exposure(self, impression: Event) -> None:
        assert isinstance(impression.item, str) and isinstance(impression.time, float)
        original_id = self._original_ids.get(impression.item, impression.item)
        self._exposure_times[impression.user][original_id] = impression.time

    def _was_exposed(self, request: EvaluationRequest, item_id: str, window_seconds: float) -> bool:
        """Return whether the user saw the item, or a repost of it, within `window_seconds` before `request`."""
        time = self._exposure_times[request.user].get(self._original_ids.get(item_id, item_id))
        return time is not None and time > request.position.time - window_seconds
